import type { Logger } from 'pino';
import { compareFleetStates, initialFleetState, type v1, workerService } from '../../proto/contract.js';
import { setsOf } from '../../proto/kept-sets.js';
import { ApiError } from '../ground/errors.js';
import type { Connection } from '../resources/pool/connection.js';
import type { Roster, Worker } from '../resources/pool/roster.js';
import { gather, isFailure, isTimeout, type Outcome, outcomeOf } from './outcomes.js';
import type { Supply } from './supply.js';

const RETRY_MS = 2000;

const hasReached = (status: v1.WorkerStatus, state: v1.FleetState) =>
  compareFleetStates(status.state ?? initialFleetState, state) >= 0;

/** Brings every worker to the newest state. All gateways do this, so it is finished even if the committing one dies. */
export class Propagation {
  private readonly sent = new WeakMap<Connection, { state: v1.FleetState; outcome: Promise<Outcome> }>();

  constructor(
    private readonly roster: Roster,
    private readonly supply: Supply,
    private readonly logger: Logger,
  ) {
    // Each heartbeat is a change, which is what retries a failure.
    const catchUp = () => {
      for (const worker of roster.workers()) if (roster.isBehind(worker.status)) void this.send(worker);
    };
    roster.on('change', catchUp).on('state', catchUp);
    catchUp();
  }

  /**
   * Resolves once the newest state is in force on every worker that may be sampling, those that join meanwhile included.
   * One that has no sequences and has not even reached the `previous` state gets no traffic, and is not waited for.
   */
  async settle(previous: v1.FleetState): Promise<void> {
    const maySample = ({ status }: Worker) => status.running + status.queued > 0 || hasReached(status, previous);
    const outcomes = new Map<Connection, Outcome>();
    const applied = () => [...outcomes.values()].includes('done');
    for (;;) {
      const open = this.roster.workers().filter(({ connection }) => !outcomes.has(connection));
      const workers = applied() ? open.filter(maySample) : open;
      if (workers.length === 0) break;
      const gathered = await gather(workers, (worker) => this.send(worker), maySample);
      for (const [{ connection }, outcome] of gathered) outcomes.set(connection, outcome);
    }
    const failure = [...outcomes.values()].find(isFailure);
    if (!failure || applied()) return;
    throw new ApiError('unavailable', `The change is committed, but no worker has applied it. ${failure.message}`);
  }

  /** Asks even the workers that have answered. */
  settleAgain(): Promise<void> {
    for (const { connection } of this.roster.workers()) this.sent.delete(connection);
    return this.settle(this.roster.state);
  }

  private send(worker: Worker): Promise<Outcome> {
    const { state } = this.roster;
    const last = this.sent.get(worker.connection);
    if (last?.state === state) return last.outcome;
    const outcome = this.apply(worker, state);
    this.sent.set(worker.connection, { state, outcome });
    return outcome;
  }

  private async apply(worker: Worker, state: v1.FleetState): Promise<Outcome> {
    const { address, connection } = worker;
    const call = () => connection.channel.call(workerService.applyState, { state });
    const outcome = await outcomeOf(worker, this.supply.calling(worker, setsOf(state), call));
    if (outcome === 'done') return outcome;
    const { status } = connection;
    // It has the state, and is waiting for running sequences to finish, which may take any time.
    if (isTimeout(outcome) && status && hasReached(status, state)) {
      return status.running > 0 ? this.apply(worker, state) : 'done';
    }
    setTimeout(() => this.sent.get(connection)?.state === state && this.sent.delete(connection), RETRY_MS).unref();
    if (outcome === 'lost') return outcome;
    this.logger.error({ worker: address, epoch: state.epoch, problem: outcome.message }, 'worker cannot catch up');
    this.roster.fellBehind(connection);
    // It would go on sampling in the old state.
    if (!connection.idle) connection.end('crash', outcome.message);
    return outcome;
  }
}
