import type { v1 } from '../../../proto/contract.js';

/** An engine's number formats as one name. The types of quantized weights and of the cache follow the main one. */
export const precisionOf = (dtype: string, ...others: (string | null | undefined)[]) =>
  [dtype, ...others.filter((each) => each && each !== 'auto')].join(' with ');

/** How to drive one kind of engine. Every call is safe to repeat, and fails with a `Refusal`. */
export interface EngineControl {
  /** The folder or Hub ID that the engine was started with. */
  readonly startingPath: string;
  /** Why a load would leave it with a mixture of old and new weights, if it would. */
  readonly cannotLoad?: string;
  /** Whether it takes fused experts for a family that is published with a tensor for each. Absent if it always does. */
  readsFusedExperts?(modelType: string): boolean;
  /** As in `DescribeResponse`. */
  readonly precision: string;
  /** What becomes of the weights in its sleep. Absent if sleep would free nothing. */
  readonly asleep?: 'parked' | 'lost';
  readonly receiver: Pick<v1.BroadcastStatus.$Properties, 'ranks' | 'backend' | 'obstacle' | 'preservedNames'>;
  /** Requests stay in the engine. With `recompute`, it drops their keys and values, and its prefix cache. */
  pause(recompute: boolean): Promise<void>;
  resume(): Promise<void>;
  /** Overwrites the weights of a paused engine. After a failure they may be anything. */
  load(path: string): Promise<void>;
  /** The engine's own name for its weights. */
  label(): Promise<string>;
  setLabel(label: string): Promise<void>;
  /** For a paused engine. */
  sleep(): Promise<void>;
  /** The weights wake first. Once the cache has woken, the engine may run. */
  wake(part: 'weights' | 'cache'): Promise<void>;
  /** The raw logprobs of all tokens but the first, computed afresh. One that the engine cannot give is NaN. */
  score(tokenIds: number[], adapter?: string): Promise<number[]>;
}
