import { setTimeout as delay } from 'node:timers/promises';
import { ApiError } from '../../ground/errors.js';
import type { Store } from '../../resources/store/store.js';
import type { TextThreads } from '../../resources/text/threads.js';
import { type Download, Downloads, type Form } from './downloads.js';
import { recordRefusal } from './running-request.js';
import { sessionKey } from './session-format.js';
import { parseExchange, readExchanges } from './session-record.js';
import { readState, type SessionSettings, type SessionState, writeSettings } from './session-state.js';
import { summaryOf } from './summary.js';

const notFound = (id: string) => new ApiError('notFound', `There is no session "${id}"; it may have expired`);

/** How many IDs a walk over a prefix takes at a time. */
const PAGE = 256;
/** How long closing waits for running requests to be stored, and how often it aborts them meanwhile. */
const CLOSE_MS = { patience: 10_000, interval: 25 };

/** What a trainer does with whole sessions. */
export class Sessions {
  private readonly downloads: Downloads;

  /** `abort` ends exchanges by their IDs, whichever gateway runs them. */
  constructor(
    private readonly store: Store,
    threads: TextThreads,
    private readonly abort: (ids: string[]) => Promise<unknown>,
  ) {
    this.downloads = new Downloads(store, threads);
  }

  export(id: string, form: Form): Download {
    return this.downloads.one(id, form, () => notFound(id));
  }

  /** The trajectories of every session under a prefix, a line for each. */
  exportAll(prefix: string): Download {
    return this.downloads.all(this.pages(prefix));
  }

  async list(prefix: string, after: string | undefined, limit: number) {
    const ids = await this.ids(prefix, after, limit + 1);
    const entries = ids.slice(0, limit).map(async (id) => {
      const state = await readState(this.store, sessionKey(id));
      return state ? this.entry(id, state) : [];
    });
    return { sessions: (await Promise.all(entries)).flat(), next: ids.length > limit ? ids[limit - 1] : null };
  }

  /** Creates the session if need be. Closing resolves once the running requests have been aborted and stored. */
  async update(id: string, settings: SessionSettings) {
    const key = sessionKey(id);
    await writeSettings(this.store, key, settings);
    const deadline = performance.now() + CLOSE_MS.patience;
    for (;;) {
      const state = await readState(this.store, key);
      if (!state) throw notFound(id);
      if (!settings.closed || state.running.length === 0 || performance.now() > deadline) return this.entry(id, state);
      // A request may not have reached its worker yet, so this is repeated.
      await this.abort(state.running);
      await delay(CLOSE_MS.interval);
    }
  }

  refused(id: string, error: Error): Promise<void> {
    return recordRefusal(this.store, sessionKey(id), error);
  }

  async delete(id: string): Promise<void> {
    if (!(await this.store.delete(sessionKey(id)))) throw notFound(id);
  }

  /** Returns how many there were. */
  async deleteAll(prefix: string): Promise<number> {
    let count = 0;
    for await (const ids of this.pages(prefix)) {
      count += (await Promise.all(ids.map((id) => this.store.delete(sessionKey(id))))).filter(Boolean).length;
    }
    return count;
  }

  private async ids(prefix: string, after: string | undefined, limit: number): Promise<string[]> {
    const keys = await this.store.keys(sessionKey(prefix), after && sessionKey(after), limit);
    return keys.map((key) => key.slice(sessionKey('').length));
  }

  private async *pages(prefix: string): AsyncGenerator<string[]> {
    for (
      let ids = await this.ids(prefix, undefined, PAGE);
      ids.length > 0;
      ids = await this.ids(prefix, ids.at(-1), PAGE)
    ) {
      yield [...ids];
    }
  }

  private async entry(id: string, state: SessionState) {
    const uncounted = state.exchanges.filter((each) => !state.turns.get(each));
    const older = uncounted.length > 0 ? await readExchanges(this.store, sessionKey(id), uncounted) : [];
    const counts = [...state.turns.values(), ...older.map((json) => parseExchange(json).turns.length)];
    return { ...summaryOf(id, state), turns: counts.reduce((sum, count) => sum + count, 0) };
  }
}
