import { status as grpc, type ServiceError } from '@grpc/grpc-js';
import { ApiError, type ErrorKind } from '../ground/errors.js';
import type { Worker } from '../resources/pool/roster.js';

/** What came of a call to a worker. A worker that was `lost` serves nobody, so it fails no control call. */
export type Outcome = 'done' | 'lost' | ApiError;

const kinds: Partial<Record<grpc, ErrorKind>> = {
  [grpc.INVALID_ARGUMENT]: 'invalid',
  [grpc.UNIMPLEMENTED]: 'unsupported',
};

export function outcomeOf({ address, connection }: Worker, call: Promise<unknown>): Promise<Outcome> {
  return call.then(
    () => 'done',
    (error: ServiceError | ApiError) => {
      if (error instanceof ApiError) return error;
      const { code, details } = error;
      if (!connection.status || code === grpc.UNAVAILABLE || code === grpc.CANCELLED) return 'lost';
      if (code !== grpc.DEADLINE_EXCEEDED)
        return new ApiError(kinds[code] ?? 'internal', `Worker ${address}: ${details}`);
      return new ApiError('timeout', `Worker ${address} did not answer within --control-timeout.`);
    },
  );
}

export const isFailure = (outcome: Outcome) => outcome instanceof ApiError;
export const isTimeout = (outcome: Outcome) => isFailure(outcome) && outcome.kind === 'timeout';

/**
 * Calls all workers and returns the outcomes so far. It waits for those that are `needed`, and for the rest, which may
 * be stuck, only until some call is done.
 */
export async function gather(
  workers: Worker[],
  call: (worker: Worker) => Promise<Outcome>,
  needed: (worker: Worker) => boolean,
): Promise<Map<Worker, Outcome>> {
  const outcomes = new Map<Worker, Outcome>();
  await new Promise<void>((resolve) => {
    const check = () => {
      const open = workers.filter((worker) => !outcomes.has(worker));
      if (open.length === 0 || (!open.some(needed) && [...outcomes.values()].includes('done'))) resolve();
    };
    for (const worker of workers)
      void call(worker)
        .then((outcome) => outcomes.set(worker, outcome))
        .then(check);
    check();
  });
  return outcomes;
}
