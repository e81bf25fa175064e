import { status as grpc, type ServiceError } from '@grpc/grpc-js';
import type { Logger } from 'pino';
import { type v1, workerService } from '../../proto/contract.js';
import { ApiError, type ErrorKind } from '../errors.js';
import type { Connection } from '../pool/connection.js';
import type { Roster, Worker } from '../pool/roster.js';

const RETRY_MS = 2000;

/** What came of a call to a worker. A worker that was `lost` serves nobody, so it fails no control call. */
export type Outcome = 'done' | 'lost' | ApiError;

const kinds: Partial<Record<grpc, ErrorKind>> = {
  [grpc.INVALID_ARGUMENT]: 'invalid',
  [grpc.UNIMPLEMENTED]: 'unsupported',
};

export function outcomeOf({ address, connection }: Worker, call: Promise<unknown>): Promise<Outcome> {
  return call.then(
    () => 'done',
    ({ code, details }: ServiceError) => {
      if (!connection.status || code === grpc.UNAVAILABLE || code === grpc.CANCELLED) return 'lost';
      return new ApiError(kinds[code] ?? 'internal', `Worker ${address}: ${details}`);
    },
  );
}

/** Brings every worker to the newest state. All gateways do this, so it is finished even if the committing one dies. */
export class Propagation {
  private readonly sent = new WeakMap<Connection, { state: v1.FleetState; outcome: Promise<Outcome> }>();

  constructor(
    private readonly roster: Roster,
    private readonly logger: Logger,
  ) {
    // Each heartbeat is a change, which is what retries a failure.
    const catchUp = () => {
      for (const worker of roster.workers()) if (roster.isBehind(worker.status)) void this.send(worker);
    };
    roster.on('change', catchUp).on('state', catchUp);
    catchUp();
  }

  /** Resolves once the newest state is in force on every worker that gets traffic, those that join meanwhile included. */
  async settle(): Promise<void> {
    const outcomes = new Map<Connection, Outcome>();
    for (;;) {
      const workers = this.roster.workers().filter(({ connection }) => !outcomes.has(connection));
      if (workers.length === 0) break;
      await Promise.all(workers.map(async (worker) => outcomes.set(worker.connection, await this.send(worker))));
    }
    const failure = [...outcomes.values()].find((outcome) => outcome instanceof ApiError);
    if (!failure || [...outcomes.values()].includes('done')) return;
    throw new ApiError('unavailable', `The change is committed, but no worker has applied it. ${failure.message}`);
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
    const outcome = await outcomeOf(worker, connection.channel.call(workerService.applyState, { state }));
    if (outcome === 'done') return outcome;
    setTimeout(() => this.sent.get(connection)?.state === state && this.sent.delete(connection), RETRY_MS).unref();
    if (outcome === 'lost') return outcome;
    this.logger.error({ worker: address, epoch: state.epoch, problem: outcome.message }, 'worker cannot catch up');
    // It would go on sampling in the old state.
    if (!connection.idle) connection.end('crash', outcome.message);
    return outcome;
  }
}
