import { LRUCache } from 'lru-cache';
import type { Store } from '../../resources/store/store.js';
import type { TextThreads } from '../../resources/text/threads.js';
import { locateTurn } from './session-format.js';
import { readExchanges, turnTokens } from './session-record.js';

const CACHE_BYTES = 64 << 20;
/** More stored text than this is parsed on a thread. */
const LARGEST_INLINE = 1 << 18;

/** Gives the token IDs of a line of turns. A turn never changes, so each is read and parsed once while it is in use. */
export class TokenPaths {
  private readonly known = new LRUCache<string, Uint32Array>({
    maxSize: CACHE_BYTES,
    sizeCalculation: (ids) => ids.byteLength + 400,
  });
  private readonly onThread;

  constructor(
    private readonly store: Store,
    threads: TextThreads,
  ) {
    this.onThread = threads.tasksOf<{ turnTokens: typeof turnTokens }>(new URL('./session-record.js', import.meta.url));
  }

  async read(key: string, turnIds: string[]): Promise<number[]> {
    const runs = new Map(turnIds.map((id) => [id, this.known.get(id)]));
    const missing = turnIds.filter((id) => !runs.get(id));
    for (const [at, run] of (missing.length > 0 ? await this.load(key, missing) : []).entries()) {
      runs.set(missing[at] as string, run);
      this.known.set(missing[at] as string, run);
    }
    const ids: number[] = [];
    for (const run of runs.values()) for (const id of run as Uint32Array) ids.push(id);
    return ids;
  }

  private async load(key: string, turnIds: string[]): Promise<Uint32Array[]> {
    const places = turnIds.map(locateTurn);
    const stored = await readExchanges(
      this.store,
      key,
      places.map(({ exchange }) => exchange),
    );
    const turns = places.map(({ choice }, at) => ({ json: stored[at] as string, choice }));
    const inline = stored.reduce((sum, json) => sum + json.length, 0) <= LARGEST_INLINE;
    return inline ? turnTokens(turns) : this.onThread('turnTokens', turns);
  }
}
