import { ApiError } from '../ground/errors.js';
import type { Roster, Worker } from '../resources/pool/roster.js';
import { gather, isFailure, isTimeout, type Outcome, outcomeOf } from './outcomes.js';

export const isServing = ({ condition }: Worker) => condition === 'serving';

export const stagingWorkers = (roster: Roster) => roster.workers().filter(({ condition }) => condition !== 'draining');

/** Any serving worker can refuse what is staged. One that is behind or gives no answer may be stuck, and has no veto. */
export async function stageOn(workers: Worker[], stage: (worker: Worker) => Promise<unknown>): Promise<Outcome[]> {
  const outcomes = await gather(workers, (worker) => outcomeOf(worker, stage(worker)), isServing);
  for (const [worker, outcome] of outcomes) {
    if (isFailure(outcome) && isServing(worker) && !isTimeout(outcome)) throw outcome;
  }
  return [...outcomes.values()];
}

export function expectStaged(outcomes: Outcome[]): void {
  if (outcomes.includes('done')) return;
  throw (
    outcomes.find(isFailure) ?? new ApiError('unavailable', 'No worker was available to check the weights. Try again.')
  );
}

export async function stageEverywhere(roster: Roster, stage: (worker: Worker) => Promise<unknown>): Promise<void> {
  expectStaged(await stageOn(stagingWorkers(roster), stage));
}
