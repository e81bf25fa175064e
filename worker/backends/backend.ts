import { initialFleetState, type Probe, type v1 } from '../../proto/contract.js';

/** What a backend reports after a step, or whenever it has something to say between steps. */
export interface StepReport {
  /** Attempts are the process-wide ones that `submit` was given. */
  accepted: number[];
  started: number[];
  updates: v1.SequenceUpdate.$Properties[];
  weightVersion: string;
  adapters?: Adapter[];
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
  /** Tokens that our own engine has drafted, and those of them that spared a sequence a step. */
  proposedTokens?: number;
  acceptedTokens?: number;
  /** Only our own engine knows its cache. */
  cache?: CacheStatus;
}

export interface BackendListener {
  report(report: StepReport): void;
  /** The backend cannot go on, and the process should exit. */
  fail(error: Error): void;
  /** `InPlaceWeights.status` may have changed. */
  changed?(): void;
}

export type Adapter = Pick<v1.Adapter, 'name' | 'digest' | 'version'>;

export const adapterNamed = (adapters: Adapter[] | undefined, name: string) =>
  adapters?.findLast((each) => each.name === name);

/** What a backend is to do until it is told otherwise. */
export interface Orders {
  checkpointDigest: string;
  weightVersion: string;
  /** As in `FleetState`. */
  probe?: Probe;
  /** Every sequence's adapter is among these. */
  adapters: Adapter[];
  /** Every sequence's snapshot is among these, and is held. */
  snapshots?: Pick<v1.Snapshot, 'id' | 'checkpointDigest'>[];
  /** The device's memory is given back, and the cache is lost. */
  asleep: boolean;
  /** Whether queued sequences may start. */
  admitting: boolean;
  /** Whether those that have output may start even so, as after a failover during a pause that waits for them. */
  finishing?: boolean;
  /** What becomes of running sequences. Frozen ones keep their keys and values, even under new weights. */
  running: 'go on' | 'freeze' | 'requeue';
}

export const initialOrders: Orders = {
  checkpointDigest: '',
  weightVersion: initialFleetState.weightVersion,
  adapters: [],
  asleep: false,
  admitting: true,
  running: 'go on',
};

/** How a sequence ends, if not by itself. */
export type Ending = Pick<v1.SequenceUpdate.$Properties, 'finishReason' | 'error'>;

/** A checkpoint or an adapter that is serving, or has just been staged. */
export interface Staged {
  kind: 'weights' | 'adapter';
  digest: string;
}

/** What a backend adds whose engine has room for one set of weights, and can be changed by others. */
export interface InPlaceWeights {
  /** As in `WorkerStatus`. */
  status(): { loading: boolean; lacksWeights: boolean; startingProbe?: Probe };
  /** What the engine gave with the serving or the staged checkpoint. */
  probeOf(digest: string): Probe | undefined;
  /** As `LeaseStage`. */
  lease(digest: string, ms: number): Promise<void>;
  /** Brings `status` up to date by a probe. */
  check(): Promise<void>;
}

/** What a backend adds whose engine takes part in a trainer's broadcasts. */
export interface BroadcastReceiver {
  status(): v1.BroadcastStatus.$Properties;
  /** As `Broadcast`. */
  step(request: v1.BroadcastRequest): Promise<v1.BroadcastResponse.$Properties>;
}

/**
 * What runs sequences behind the gRPC service: our own engine, or a remote one. It owns the only queue, and knows
 * nothing of pauses, drains and aborts, which `Control` makes of these methods.
 *
 * No method blocks the calling thread, and calls take effect in the order in which they were made.
 */
export interface Backend {
  readonly device: string;
  /** How many sequences can run at once. */
  readonly slots: number;
  readonly maxModelLen: number;
  /** As in `DescribeResponse`. */
  readonly precision?: string;
  /** As in `WorkerStatus`. */
  readonly outputAsPrompt?: boolean;
  readonly readsImages?: boolean;
  /** Whether it obeys the order to freeze. */
  readonly canFreeze?: boolean;
  readonly inPlace?: InPlaceWeights;
  readonly broadcasts?: BroadcastReceiver;
  /** Absent unless it takes adapters. */
  readonly adapterLimits?: { count: number; rank: number };
  listen(listener: BackendListener): void;
  /** The service has checked the submission against the vocabulary and the context, and made its attempts unique. */
  submit(submission: v1.Submission): void;
  /** Drops sequences without a further update. */
  cancel(attempts: number[]): void;
  /** Ends sequences after every token that they have sampled. With `queuedOnly`, those that are running stay. */
  end(attempts: number[], ending: Ending, queuedOnly?: boolean): Promise<void>;
  /** Forgets every prefix. With `recompute`, running sequences compute their keys and values again too. */
  flushCache(recompute?: boolean): Promise<void>;
  /**
   * Loads the safetensors files in `folder` beside the serving weights, in place of any that were staged, or rejects
   * with a `Refusal`. Calls do not overlap, and staging the same digest again is cheap. `first` is as in
   * `StageWeightsRequest`.
   */
  stage(digest: string, folder: string, first?: boolean): Promise<void>;
  /** The same for a PEFT folder. One that is `idle` is not read until it is used. */
  stageAdapter(digest: string, folder: string, idle?: boolean): Promise<void>;
  /**
   * Keeps a second copy of the serving weights, or else loads `folder`, until orders have named it as a snapshot and
   * ceased to. Rejects with a `Refusal` if there is no room. A backend that serves one set of weights leaves this out.
   */
  holdSnapshot?(digest: string, folder: string | undefined): Promise<void>;
  /** The raw logprobs of all tokens but the first, or undefined if it cannot score now. Does not overlap with staging. */
  score?(staged: Staged, tokenIds: number[]): Promise<number[] | undefined>;
  /** As in `WorkerStatus`. */
  heldAdapters?(): string[];
  /**
   * Takes the memory back that it gave up for sleep, but runs nothing until its orders say so. Rejects with a `Refusal` if
   * there is too little. A backend that cannot sleep leaves this out.
   */
  prepareWake?(): Promise<void>;
  /**
   * Takes new orders between two steps; their checkpoint and adapters are serving or have been staged. Resolves once no
   * later token can come from the old ones.
   */
  apply(orders: Orders): Promise<void>;
  /** How long the step in progress has run, in milliseconds. 0 between steps. */
  stepAge(): number;
  counters(): BackendCounters;
  close(): Promise<void>;
}
