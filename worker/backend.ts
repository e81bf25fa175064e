import type { v1 } from '../proto/contract.js';

/** What a backend reports after a step, or whenever it has something to say between steps. */
export interface StepReport {
  /** Attempts are the process-wide ones that `submit` was given. */
  accepted: number[];
  started: number[];
  updates: v1.SequenceUpdate.$Properties[];
  weightVersion: string;
  running: number;
  queued: number;
}

/** As in `WorkerStatus`. */
export interface CacheStatus {
  capacityTokens: number;
  usedTokens: number;
  preemptions: number;
}

/** Totals since start-up. */
export interface BackendCounters {
  steps: number;
  promptTokens: number;
  cachedTokens: number;
  outputTokens: number;
  /** Only our own engine knows its cache. */
  cache?: CacheStatus;
}

export interface BackendListener {
  report(report: StepReport): void;
  /** The backend cannot go on, and the process should exit. */
  fail(error: Error): void;
}

/**
 * What runs sequences behind the gRPC service: our own engine, or an adapter to another one. It owns the only queue.
 * No method blocks the calling thread, and calls take effect in the order in which they were made.
 */
export interface Backend {
  readonly device: string;
  /** How many sequences can run at once. */
  readonly slots: number;
  readonly maxModelLen: number;
  /** The model's own context length, if no flag has set `maxModelLen`. */
  readonly modelPositions?: number;
  /** As in `WorkerStatus`. */
  readonly outputAsPrompt?: boolean;
  listen(listener: BackendListener): void;
  /** The service has checked the submission against the vocabulary and the context, and made its attempts unique. */
  submit(submission: v1.Submission): void;
  /** Drops sequences without a further update. */
  cancel(attempts: number[]): void;
  /** Ends sequences with an abort finish, after every token that they have sampled. */
  abort(attempts: number[]): Promise<void>;
  /** Ends every sequence that is not running, now and from now on, with ERROR_CODE_UNAVAILABLE. */
  drain(): void;
  flushCache(): Promise<void>;
  /**
   * Loads the safetensors files in `folder` beside the serving weights, in place of any that were staged, or rejects
   * with a `Refusal`. Calls do not overlap, and staging the same digest again is cheap. A backend that cannot change its
   * weights leaves this out.
   */
  stage?(digest: string, folder: string): Promise<void>;
  /**
   * Takes the memory back that it gave up for sleep, but runs nothing until a state says so. Rejects with a `Refusal` if
   * there is too little. A backend that cannot sleep leaves this out.
   */
  prepareWake?(): Promise<void>;
  /**
   * Applies a newer state between two steps; its checkpoint is the serving one or has been staged. Resolves once no
   * later token can come from the old state. It does not wait for PAUSE_MODE_WAIT's sequences to finish.
   */
  apply(state: v1.FleetState): Promise<void>;
  /** How long the step in progress has run, in milliseconds. 0 between steps. */
  stepAge(): number;
  counters(): BackendCounters;
  close(): Promise<void>;
}
