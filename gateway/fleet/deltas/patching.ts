// Makes a whole kept set from an earlier one and a delta. From then on it is staged and committed as any other.
import { join } from 'node:path';
import { isBroadcast } from '../../../proto/contract.js';
import { DELTA_SHELF, filesIn, isShard, SLIME_INDEX } from '../../../proto/deltas/kept-deltas.js';
import { patchSet } from '../../../proto/deltas/patch-set.js';
import { baseSet, writeSet } from '../../../proto/kept-sets.js';
import { ApiError } from '../../ground/errors.js';
import type { Roster } from '../../resources/pool/roster.js';
import { Checkpoints, type Taken } from '../checkpoints.js';
import type { WeightSource } from '../intake.js';
import type { Supply } from '../supply.js';
import type { Upload } from '../upload.js';

export interface DeltaFiles {
  /** For messages. */
  name: string;
  /** Paths by name. */
  files: Map<string, string>;
  version?: number;
  baseVersion?: number;
}

export const badDelta = (message: string) => new ApiError('invalid', message, null, 'bad_delta');
export const wrongBase = (message: string) => new ApiError('conflict', message, 'base_version', 'wrong_base');

export class Patching {
  constructor(
    private readonly checkpointDir: string,
    private readonly roster: Roster,
    private readonly supply: Supply,
  ) {}

  /** An upload that is a delta on the serving weights, in slime's format. */
  ofUpload({ name, folder, files }: Upload, baseVersion: string): WeightSource {
    const keep = async (kept: Checkpoints) => {
      const { checkpointDigest: base, weightVersion: serving } = this.roster.state;
      const whole = 'Send the whole weights.';
      if (baseVersion !== serving)
        throw wrongBase(`The delta builds on version ${baseVersion}, but version ${serving} is serving. ${whole}`);
      if (isBroadcast(base)) throw wrongBase(`Version ${serving} came by a broadcast, and has no files. ${whole}`);
      const names = [...files.keys()];
      if (!files.has(SLIME_INDEX)) throw badDelta(`${name} has no ${SLIME_INDEX}, which describes a delta.`);
      const other = names.find((file) => file !== SLIME_INDEX && !isShard(file));
      if (other) throw badDelta(`${name} has ${other}, but a delta changes only tensors. ${whole}`);
      if (base && !(await this.has(base))) throw wrongBase(`No copy is left of version ${serving}. ${whole}`);
      return this.apply(kept, base, { name, files: new Map(names.map((file) => [file, join(folder, file)])) });
    };
    return { name, keep };
  }

  /** Whether this gateway has a set, or has now got it from a worker. */
  has(digest: string): Promise<boolean> {
    return this.supply.folderOf(baseSet(digest)).then(
      () => true,
      (error) => (error instanceof ApiError && error.kind === 'unavailable' ? false : Promise.reject(error)),
    );
  }

  /** A copy of the files that the workers started with, which no gateway needs to see. */
  keepStarting(kept: Checkpoints): Promise<Taken> {
    return kept.create('The starting weights', async (scratch) => ({
      digest: await writeSet(scratch, this.supply.relay(baseSet(''))),
    }));
  }

  /** An empty `base` is the starting weights. */
  async apply(kept: Checkpoints, base: string, { name, files, ...versions }: DeltaFiles): Promise<Taken> {
    const folder = join(this.checkpointDir, DELTA_SHELF);
    const shelf = new Checkpoints(folder);
    const { lineage } = this.supply;
    // A copy holds still while it is read, and is what workers are sent.
    const delta = await shelf.keep(files, name);
    let starting: Taken | undefined;
    try {
      starting = base ? undefined : await this.keepStarting(kept);
      const job = {
        base: await filesIn(await this.supply.folderOf(baseSet(starting?.digest ?? base))),
        delta: await filesIn(join(folder, delta.digest)),
        ...versions,
      };
      const result = await kept.create(name, async (into) => {
        const outcome = await patchSet({ ...job, into });
        if ('problem' in outcome) throw badDelta(`${name} cannot be applied. ${outcome.problem}`);
        if ('code' in outcome) throw Object.assign(new Error(outcome.code), outcome);
        return outcome;
      });
      lineage.add({ base, delta: delta.digest, result: result.digest });
      // The next delta tries again.
      await shelf.pruneUnused(lineage.deltas).catch(() => {});
      return result;
    } catch (error) {
      if (delta.created) await shelf.remove(delta);
      throw error;
    } finally {
      // It stays if it is also the result, which has claimed it.
      if (starting?.created) await kept.remove(starting);
    }
  }
}
