import type { Pipeline } from '../generation/pipeline.js';
import type { Model } from '../model/model.js';
import type { Store } from '../store/store.js';
import type { Spelling } from './token-fields.js';

/** What the dialects' routes are given. */
export interface DialectContext {
  /** Waits, for a bounded time, until a worker has described it. */
  model(): Promise<Model>;
  pipeline: Pipeline;
  store: Store;
  spellings: readonly Spelling[];
  /** How long a client may leave its reply unread. */
  stallMs: number;
  /** Whether /generate streams deltas. By default each chunk holds all so far, as SGLang's does. */
  incrementalGenerate: boolean;
}
