// Where a prompt that comes as token IDs stands in its session's tree.
import { LRUCache } from 'lru-cache';
import type { Store } from '../../resources/store/store.js';
import type { PlacedPrompt } from '../../resources/text/images/model-images.js';
import type { TextThreads } from '../../resources/text/threads.js';
import { type Placement, turnId } from './session-format.js';
import { parseExchange, readExchanges } from './session-record.js';
import { loadRows } from './stored-routes.js';

const CACHE_BYTES = 64 << 20;

/** An exchange's part of the tree. This runs on a text thread. */
export function branchOf(json: string) {
  const { lineage = '', placement, promptIds, images = [], turns } = parseExchange(json);
  return {
    parent: placement.parent,
    lineage,
    prompt: Uint32Array.from(promptIds),
    images,
    turns: turns.map(({ tokenIds, columns }) => ({
      ids: Uint32Array.from(tokenIds),
      routesEnd: loadRows(columns.routed_experts)?.end ?? 0,
    })),
  };
}

type Branch = ReturnType<typeof branchOf>;

/** A turn whose IDs, with all before them, are the prompt's up to `end`. */
interface Reached {
  id: string | null;
  end: number;
  routesEnd: number;
}

export class TokenTree {
  private readonly known = new LRUCache<string, Branch>({
    maxSize: CACHE_BYTES,
    sizeCalculation: ({ prompt, turns }) =>
      turns.reduce((sum, { ids }) => sum + ids.byteLength + 400, prompt.byteLength + 400),
  });
  private readonly onThread;

  constructor(
    private readonly store: Store,
    threads: TextThreads,
  ) {
    this.onThread = threads.tasksOf<{ branchOf: typeof branchOf }>(new URL(import.meta.url));
  }

  /** Finds the deepest turn of this lineage whose IDs start the prompt. Of equal ones it takes the newest. */
  async find(key: string, { ids, images }: PlacedPrompt, lineage: string) {
    const has = (run: Uint32Array, start: number) => run.every((id, at) => ids[start + at] === id);
    // Images of one size have the same tokens.
    const shows = (branch: Branch, offset: number) =>
      branch.images.every(({ id, start }) =>
        images?.placed.some((each) => each.id === id && each.start === offset + start),
      );
    let deepest: Reached = { id: null, end: 0, routesEnd: 0 };
    const reached = new Map([[deepest.id, deepest]]);
    /** The prompt goes on past these turns with an answer that is none of those that were sampled there. */
    const edited = new Set<Reached>();
    const [exchanges = []] = await this.store.read(key, ['exchanges']);
    for (const exchange of exchanges) {
      const branch = await this.branch(key, exchange);
      const parent = reached.get(branch.parent);
      if (!parent || branch.lineage !== lineage || !has(branch.prompt, parent.end) || !shows(branch, parent.end))
        continue;
      const start = parent.end + branch.prompt.length;
      if (ids.length > start) edited.add(parent);
      for (const [choice, turn] of branch.turns.entries()) {
        if (turn.ids.length === 0 || !has(turn.ids, start)) continue;
        const routesEnd = Math.max(turn.routesEnd, parent.routesEnd);
        const found = { id: turnId(exchange, choice), end: start + turn.ids.length, routesEnd };
        reached.set(found.id, found);
        if (found.end >= deepest.end) deepest = found;
      }
    }
    const { id: parent, end, routesEnd } = deepest;
    const match = edited.has(deepest) ? (parent ? 'partial' : 'unknown') : parent ? 'continued' : 'new';
    const placement: Placement = { parent, match, ambiguous: false, loose: false };
    return { placement, parentEnd: end, routesEnd };
  }

  private async branch(key: string, exchange: string): Promise<Branch> {
    const known = this.known.get(exchange);
    if (known) return known;
    const [json] = await readExchanges(this.store, key, [exchange]);
    const branch = await this.onThread('branchOf', json as string);
    this.known.set(exchange, branch);
    return branch;
  }
}
