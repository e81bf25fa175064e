// Pause, drain and abort, for every kind of backend.
import { once } from 'node:events';
import { v1 } from '../../proto/contract.js';
import { type Adapter, adapterNamed, type Backend, type Orders } from '../backends/backend.js';
import { unavailable } from '../ground/refusal.js';
import type { SequenceTable } from './sequence-table.js';

const { PAUSE_MODE_ABORT, PAUSE_MODE_KEEP, PAUSE_MODE_RECOMPUTE, PAUSE_MODE_WAIT } = v1.PauseMode;

/** A backend that cannot freeze a sequence requeues it. */
export function ordersFor(state: v1.FleetState, canFreeze: boolean | undefined): Orders {
  const { checkpointDigest, weightVersion, pause, asleep } = state;
  const adapters = state.adapters.map(({ name, digest, version }) => ({ name, digest, version }));
  let running: Orders['running'] = 'go on';
  if (pause === PAUSE_MODE_KEEP) running = canFreeze ? 'freeze' : 'requeue';
  if (pause === PAUSE_MODE_RECOMPUTE || asleep) running = 'requeue';
  const finishing = pause === PAUSE_MODE_WAIT && !asleep;
  const admitting = !pause && !asleep;
  const probe = state.probe ? { probe: state.probe } : {};
  const snapshots = state.snapshots.map(({ id, checkpointDigest }) => ({ id, checkpointDigest }));
  const frozen = snapshots.length > 0 ? { snapshots } : {};
  return { checkpointDigest, weightVersion, ...probe, ...frozen, adapters, asleep, admitting, finishing, running };
}

export class Control {
  /** Those of the last orders, which any sequence that is submitted from now on will meet. */
  private adapters: Adapter[] = [];
  private snapshots: Orders['snapshots'];

  constructor(
    private readonly backend: Backend,
    private readonly table: SequenceTable,
  ) {}

  /** Ends sequences with the tokens so far, and returns how many. */
  abort({ all, requestIds }: Pick<v1.AbortRequest, 'all' | 'requestIds'>): Promise<number> {
    const named = new Set<string | undefined>(requestIds);
    return this.abortWhere((request) => all || named.has(request.context.requestId) || named.has(request.abortId));
  }

  /** Whether a request names an adapter that has been unloaded, or a snapshot that has been deleted. */
  isOrphan({ adapter, snapshot }: { adapter: string; snapshot: string }): boolean {
    if (snapshot) return !this.snapshots?.some(({ id }) => id === snapshot);
    return adapter !== '' && !adapterNamed(this.adapters, adapter);
  }

  /** Resolves once no later token can come from the previous state. */
  async enter(state: v1.FleetState, previous: v1.FleetState): Promise<void> {
    const aborts = state.pause === PAUSE_MODE_ABORT && previous.pause !== PAUSE_MODE_ABORT;
    const orders = ordersFor(state, this.backend.canFreeze);
    this.adapters = orders.adapters;
    this.snapshots = orders.snapshots;
    // Both calls are made at once, so that no sequence comes between them.
    await Promise.all([this.abortWhere((request) => aborts || this.isOrphan(request)), this.backend.apply(orders)]);
  }

  /** Resolves once no sequence is running or about to go on from its output, or `waiting` is false. */
  async settle(waiting: () => boolean): Promise<void> {
    while (waiting() && (this.table.running > 0 || this.table.anyOutput)) await once(this.table, 'change');
  }

  /** Hands back whatever is queued, now or later, until no sequence is left. */
  async drain(): Promise<void> {
    const { table, backend } = this;
    const ending = unavailable('The worker is draining.').ending;
    // A request's choices move together, so they stay if one that has begun could not go on elsewhere.
    const movable = () => table.attempts((request) => !(backend.outputAsPrompt && request.boundToOutput));
    while (table.size > 0) {
      // Its report is a change like any other. A backend that is stuck or has failed is dealt with elsewhere.
      if (table.size > table.running) backend.end(movable(), ending, true).catch(() => {});
      if (table.size > 0) await once(table, 'change');
    }
  }

  private async abortWhere(matches: Parameters<SequenceTable['attempts']>[0]): Promise<number> {
    const attempts = this.table.attempts(matches);
    if (attempts.length > 0) await this.backend.end(attempts, { finishReason: v1.FinishReason.FINISH_REASON_ABORT });
    return attempts.length;
  }
}
