import { setTimeout as delay } from 'node:timers/promises';
import type { SamplingFields } from '../../generation/settings/fields.js';
import { guardOf } from '../../generation/settings/guard.js';
import { pinFields, pinForRequest } from '../../generation/settings/pin.js';
import { ApiError } from '../../ground/errors.js';
import { recordLost } from '../../resources/store/limits.js';
import type { Store } from '../../resources/store/store.js';
import { begunList } from './session-format.js';
import { describeError, type Ending, PULSE_MS, pinnedSampling, readTurnSettings } from './session-state.js';

const RETRY_MS = 100;

export const hungUp = new ApiError('invalid', 'The client hung up before the turn was over', null, 'cancelled');

/** What the trainer has pinned for one request. */
export interface Pins {
  model: string | undefined;
  over<Fields extends SamplingFields>(fields: Fields): Fields;
}

const recorded = new WeakSet<object>();

const codeOf = (error: unknown) => (error instanceof ApiError ? error.code : null);

export const isOutage = (error: unknown) => codeOf(error) === 'store_unavailable';

/** Repeats a write while the store is down, for as long as a silent request counts as running. Never rejects. */
export async function outlastOutage(write: () => Promise<unknown>): Promise<void> {
  const deadline = performance.now() + 3 * PULSE_MS;
  for (let wait = RETRY_MS; performance.now() < deadline; wait = Math.min(2 * wait, 5 * RETRY_MS)) {
    if (!(await write().then(() => false, isOutage))) return;
    await delay(wait, undefined, { ref: false });
  }
}

/** Adds a refusal that came before its request had begun to its session's errors. Without room, only the last is kept. */
export async function recordRefusal(store: Store, key: string, error: Error): Promise<void> {
  if (recorded.has(error)) return;
  const ending = JSON.stringify({ error: describeError(error, null) } satisfies Ending);
  try {
    await store.append(key, new Map([['ended', ending]]), { note: true, intact: true });
  } catch (problem) {
    if (isOutage(problem)) return;
    const options = { note: true, intact: true, replace: true, admitted: true };
    await store.append(key, new Map([['refusal', ending]]), options).catch(() => {});
  }
}

/** A session's note that a request is under way, by which a trainer can see it and stop it from any gateway. */
export class RunningRequest {
  parent: string | null = null;
  private pulse: NodeJS.Timeout | undefined;

  constructor(
    private readonly store: Store,
    private readonly key: string,
    private readonly id: string,
  ) {}

  /**
   * The note comes first and closing reads it last, so a request either sees the close or is seen by it. `follows` says
   * that the request has earlier answers in it. A lost session is refused, since its pins may be among what is missing.
   */
  async begin({ follows, keyed }: { follows: boolean; keyed: boolean }): Promise<Pins> {
    // A key shows that the trainer has opened the session, even to a store that has forgotten everything.
    const requires = keyed ? 'opened' : undefined;
    const items = this.beat().set(begunList(this.id), '');
    const options = { note: true, intact: true, follows, requires, unless: 'missed' };
    if (!(await this.store.append(this.key, items, options))) {
      await this.store.append(this.key, new Map([['missed', '']]), { note: true, replace: true, admitted: true });
      throw recordLost();
    }
    this.pulse = setInterval(() => this.note(this.beat()).catch(() => {}), PULSE_MS).unref();
    const settings = await readTurnSettings(this.store, this.key);
    if (settings.closed) throw new ApiError('conflict', 'The trainer has closed this session', null, 'session_closed');
    const { model } = settings;
    const pin = { ...(await pinForRequest(pinnedSampling(settings), () => this.countEarlier())), ...guardOf(settings) };
    return {
      model,
      over: (fields) => ({ ...pinFields(fields, pin), ...(model !== undefined && { lora_path: undefined }) }),
    };
  }

  /** How many of the session's requests began before this one. */
  private async countEarlier(): Promise<number> {
    const [beats = []] = await this.store.read(this.key, ['running']);
    return [...new Set(beats.map((json) => JSON.parse(json)[0]))].indexOf(this.id);
  }

  /** For a request whose turns are stored, which also says that it has ended. */
  stop(): void {
    clearInterval(this.pulse);
  }

  /** Never rejects. If the store is down, the ending is written once it is back. */
  async end(cause?: unknown): Promise<void> {
    this.stop();
    // The store has refused the note, so this is a refusal like any other.
    if (!this.pulse && !isOutage(cause)) return;
    if (cause instanceof Error) recorded.add(cause);
    // Nothing has gone wrong with an episode that its trainer has stopped.
    const failed = cause !== undefined && codeOf(cause) !== 'session_closed';
    const ending: Ending = { id: this.id, error: failed ? describeError(cause, this.parent) : undefined };
    const write = () => this.note(new Map([['ended', JSON.stringify(ending)]]));
    if (isOutage(cause) || (await write().then(() => false, isOutage))) void outlastOutage(write);
  }

  private beat(): Map<string, string> {
    return new Map([['running', JSON.stringify([this.id, Date.now()])]]);
  }

  private note(items: Map<string, string>): Promise<boolean> {
    return this.store.append(this.key, items, { note: true, admitted: true, requires: begunList(this.id) });
  }
}
