import { ApiError } from '../../ground/errors.js';
import type { Store } from '../../resources/store/store.js';
import { describeError, type Ending, foldSettings, PULSE_MS, type SessionSettings } from './session-state.js';

const recorded = new WeakSet<object>();

/** Adds a refusal that came before its request had begun to its session's errors. */
export async function recordRefusal(store: Store, key: string, error: Error): Promise<void> {
  if (recorded.has(error)) return;
  const ending: Ending = { error: describeError(error, null) };
  await store.append(key, new Map([['ended', JSON.stringify(ending)]])).catch(() => {});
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

  /** The note comes first and closing reads it last, so a request either sees the close or is seen by it. */
  async begin(): Promise<SessionSettings> {
    await this.beat();
    this.pulse = setInterval(() => this.beat('running').catch(() => {}), PULSE_MS).unref();
    const [patches = []] = await this.store.read(this.key, ['settings']);
    const settings = foldSettings(patches);
    if (settings.closed) throw new ApiError('conflict', 'The trainer has closed this session', null, 'session_closed');
    return settings;
  }

  /** For a request whose turns are stored, which also says that it has ended. */
  stop(): void {
    clearInterval(this.pulse);
  }

  /** Never rejects. If the store is down, the request will be found to be abandoned. */
  async end(cause?: unknown): Promise<void> {
    this.stop();
    if (cause instanceof Error) recorded.add(cause);
    const error = cause === undefined ? undefined : describeError(cause, this.parent);
    // Nothing has gone wrong with an episode that its trainer has stopped.
    const ending: Ending = { id: this.id, error: error?.code === 'session_closed' ? undefined : error };
    if (error?.code === 'store_unavailable') return;
    await this.store
      .append(this.key, new Map([['ended', JSON.stringify(ending)]]), { requires: 'running' })
      .catch(() => {});
  }

  private beat(requires?: string): Promise<boolean> {
    return this.store.append(this.key, new Map([['running', JSON.stringify([this.id, Date.now()])]]), { requires });
  }
}
