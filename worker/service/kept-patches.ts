// Makes a kept set from one that this worker has and the deltas since, so that only those travel.
import type { v1 } from '../../proto/contract.js';
import { deltaSet, filesIn, isWeightFile } from '../../proto/deltas/kept-deltas.js';
import { patchSet } from '../../proto/deltas/patch-set.js';
import { baseSet } from '../../proto/kept-sets.js';
import type { KeptCopies } from './kept-copies.js';

export async function patchKept({ steps }: v1.PatchKeptRequest, copies: KeptCopies, starting: string): Promise<void> {
  const open = steps.slice(steps.findLastIndex(({ result }) => copies.find(baseSet(result))) + 1);
  const deltas = open.map(({ delta }) => deltaSet(delta));
  // Before any work, since a gateway answers a lack by sending them all.
  for (const delta of deltas) copies.folderOf(delta);
  try {
    for (const { base, delta, result } of open) {
      await copies.make(baseSet(result), async (into) => {
        const outcome = await patchSet({
          base: await (base ? filesIn(copies.folderOf(baseSet(base))) : filesIn(starting, isWeightFile)),
          delta: await filesIn(copies.folderOf(deltaSet(delta))),
          into,
        });
        if (!('digest' in outcome)) throw new Error('code' in outcome ? outcome.code : outcome.problem);
        if (outcome.digest !== result) throw new Error('The delta gives other files here than on the gateway.');
      });
    }
  } finally {
    copies.committed(deltas);
  }
}
