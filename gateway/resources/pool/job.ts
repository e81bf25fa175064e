import type { v1 } from '../../../proto/contract.js';
import { settingBoundToOutput } from '../../../proto/contract.js';
import type { ApiError } from '../../ground/errors.js';

/** One choice as the pool sees it. The pool reads it afresh for every attempt. */
export interface Choice {
  readonly choiceIndex: number;
  /** Every token that `update` has delivered. */
  readonly outputIds: readonly number[];
  /** Where prompt scoring starts, for as long as this choice still owes its prompt's scores. */
  readonly scoreFrom: number | undefined;
  /** The first position that its input columns lack. */
  readonly inputRowsFrom?: number;
  /**
   * Takes an update of the current attempt that starts where `outputIds` ends and is no error. Returns true if the
   * choice wants no more, as after a stop string; the pool then cancels the attempt, unless it has finished.
   */
  update(update: v1.SequenceUpdate, weightVersion: string): boolean;
}

/** The choices of one prompt. */
export interface Job {
  readonly submission: Omit<v1.Submission.$Properties, 'sequences' | 'epoch'> & {
    requestId: string;
    promptIds: number[];
  };
  readonly choices: readonly Choice[];
  /** The client's hint that requests with the same value share a prefix. */
  readonly affinity: string | undefined;
  /** What its whole request asks of the queues, with all of its other jobs. */
  readonly demand?: { sequences: number; tokens: number };
  /** When its request came, on `performance`'s clock. An abort from then on holds for it. */
  readonly arrivedAt?: number;
  /** The client's own deadline. Like the operator's, it stands still while the fleet is paused. */
  readonly timeoutMs: number | undefined;
  /** Called once, before any update, when a worker has queued the job or it was aborted before one did. */
  accepted(): void;
  /** Ends the job: the pool has cancelled whatever of it still ran, and calls nothing after this. */
  fail(error: ApiError): void;
}

export function hasOutput({ choices }: Pick<Job, 'choices'>): boolean {
  return choices.some(({ outputIds }) => outputIds.length > 0);
}

/** Whether a worker could take the job from its next token on. */
export function canContinue(
  worker: { status: v1.WorkerStatus; maxModelLen: number },
  job: Pick<Job, 'submission' | 'choices'>,
): boolean {
  const { promptIds, sampling, images, snapshot } = job.submission;
  if (snapshot && worker.status.lackedSnapshots.includes(snapshot)) return false;
  if (images?.length && !worker.status.readsImages) return false;
  if (sampling?.givenTokenIds?.length && worker.status.outputAsPrompt) return false;
  if (promptIds.length + (sampling?.maxTokens ?? 0) > worker.maxModelLen) return false;
  return !(worker.status.outputAsPrompt && settingBoundToOutput(job.submission) && hasOutput(job));
}

/** Runs jobs to their end, across the loss of workers. */
export interface JobRunner {
  /** Calls nothing on the job before it returns. The function that it returns cancels what is left of the job. */
  run(job: Job): () => void;
}
