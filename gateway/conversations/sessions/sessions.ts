import { setTimeout as delay } from 'node:timers/promises';
import { ApiError, invalid } from '../../ground/errors.js';
import type { Store } from '../../resources/store/store.js';
import type { TextThreads } from '../../resources/text/threads.js';
import { type Download, Downloads, type Form } from './downloads.js';
import { forgetTrained } from './reward-sums.js';
import { recordRefusal } from './running-request.js';
import { locateTurn, sessionId, sessionKey, turnId } from './session-format.js';
import { parseExchange, readExchanges } from './session-record.js';
import {
  type NamedRewards,
  readState,
  type SessionSettings,
  type SessionState,
  writeRewards,
  writeSettings,
} from './session-state.js';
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
    return { sessions: await this.entries(ids.slice(0, limit)), next: ids.length > limit ? ids[limit - 1] : null };
  }

  /** The trajectories of those of these sessions that exist, a line for each. */
  exportEach(ids: string[]): Download {
    return this.downloads.all([[...ids]]);
  }

  /** What a listing says of those of these sessions that exist. */
  async entries(ids: string[]) {
    const entries = ids.map(async (id) => {
      const state = await readState(this.store, sessionKey(id));
      return state ? this.entry(id, state) : [];
    });
    return (await Promise.all(entries)).flat();
  }

  /** Creates the session if need be. Closing resolves once the running requests have been aborted and stored. */
  async update(id: string, { rewards, turnRewards, ...settings }: SessionSettings & NamedRewards) {
    const key = sessionKey(id);
    if (rewards || turnRewards || settings.untrainedTurns) {
      const before = await readState(this.store, key);
      await this.expectTurns(key, before, 'turn_rewards', Object.keys(turnRewards ?? {}));
      await this.expectTurns(key, before, 'untrained_turns', settings.untrainedTurns ?? []);
      // These come first, since the settings may finish the episode, which a taker may then have at once.
      if (rewards || turnRewards)
        await writeRewards(this.store, key, { rewards, turnRewards }, before?.rewardUpdates ?? 0);
    }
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
    await forgetTrained(this.store, prefix);
    let count = 0;
    for await (const ids of this.pages(prefix)) {
      count += (await Promise.all(ids.map((id) => this.store.delete(sessionKey(id))))).filter(Boolean).length;
    }
    return count;
  }

  private async ids(prefix: string, after: string | undefined, limit: number): Promise<string[]> {
    const keys = await this.store.keys(sessionKey(prefix), after && sessionKey(after), limit);
    return keys.map(sessionId);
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
    const counts = [...(await this.turnCounts(sessionKey(id), state)).values()];
    return { ...summaryOf(id, state), turns: counts.reduce((sum, count) => sum + count, 0) };
  }

  /** How many turns each exchange has. */
  private async turnCounts(key: string, { exchanges, turns }: SessionState): Promise<SessionState['turns']> {
    const uncounted = exchanges.filter((each) => !turns.get(each));
    const older = uncounted.length > 0 ? await readExchanges(this.store, key, uncounted) : [];
    return new Map([...turns, ...older.map(parseExchange).map(({ id, turns }) => [id, turns.length] as const)]);
  }

  /** A mistyped ID would leave a turn trained, or unrewarded, without a word. */
  private async expectTurns(key: string, state: SessionState | undefined, param: string, ids: string[]): Promise<void> {
    const counts = state && ids.length > 0 ? await this.turnCounts(key, state) : undefined;
    for (const id of ids) {
      const { exchange, choice } = locateTurn(id);
      const stored = Number.isInteger(choice) && choice >= 0 && choice < (counts?.get(exchange) ?? 0);
      if (!stored || id !== turnId(exchange, choice)) throw invalid(param, `the session has no finished turn "${id}"`);
    }
  }
}
