import { ApiError } from '../ground/errors.js';
import type { Channel } from '../resources/pool/channel.js';
import type { Roster, Worker } from '../resources/pool/roster.js';
import { gather, isFailure, isTimeout, outcomeOf } from './outcomes.js';

/** Any serving worker can refuse what is staged. One that is behind or gives no answer may be stuck, and has no veto. */
export async function stageEverywhere(roster: Roster, stage: (channel: Channel) => Promise<unknown>): Promise<void> {
  const workers = roster.workers().filter(({ condition }) => condition !== 'draining');
  const isServing = ({ condition }: Worker) => condition === 'serving';
  const outcomes = await gather(workers, (worker) => outcomeOf(worker, stage(worker.connection.channel)), isServing);
  const staged = [...outcomes.values()].includes('done');
  for (const [worker, outcome] of outcomes) {
    if (isFailure(outcome) && (!staged || (isServing(worker) && !isTimeout(outcome)))) throw outcome;
  }
  if (!staged) throw new ApiError('unavailable', 'No worker was available to check the weights. Try again.');
}
