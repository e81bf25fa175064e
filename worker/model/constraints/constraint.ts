import type { v1 } from '../../../proto/contract.js';

/** What a grammar and plug-ins allow as a sequence's next token. */
export interface Restriction {
  /** Token `id` is allowed if bit `id % 32` of word `id >> 5` is set. Valid until the next call to `next`. */
  mask?: Uint32Array;
  /** Added to the logits after the request's own bias. */
  bias?: ReadonlyMap<number, number>;
  /** The grammar is complete and there is no stop token to sample: the sequence ends here. */
  complete?: boolean;
}

/** One sequence's grammar and plug-ins. Its state is a function of the output IDs, so any worker can rebuild it. */
export interface Constraint {
  /**
   * `outputIds` is the whole output so far. A sequence sits out the steps that run while its promise is pending. An
   * exception or a rejection fails that sequence alone.
   */
  next(outputIds: readonly number[]): Restriction | Promise<Restriction>;
  dispose(): void;
}

/** Lives on the engine thread, and never blocks it. */
export interface Constraints {
  /**
   * Returns undefined for a submission with no grammar, plug-in or thinking budget. Otherwise the promise gives one
   * constraint per sequence, or rejects with a `Refusal`; the submission is accepted only after that.
   */
  prepare(submission: v1.Submission): Promise<Constraint[]> | undefined;
  close(): Promise<void>;
}
