import { once } from 'node:events';
import { Worker } from 'node:worker_threads';
import type { ModelConfig } from '../checkpoint/config.js';
import { Refusal } from '../refusal.js';
import type { PackedWeights, WeightLayout } from './packing.js';

export interface LoadOrder {
  folder: string;
  config: ModelConfig;
  layout: WeightLayout;
  /** The checkpoint is an update, which a trainer may have left half written. */
  update?: boolean;
}

export type LoadResult = PackedWeights | { refusal: string };

/** Reads, checks and packs a checkpoint on a thread of its own, so that the calling thread goes on serving. */
export async function loadWeights(order: LoadOrder): Promise<PackedWeights> {
  const thread = new Worker(new URL('./loader-thread.js', import.meta.url), { workerData: order, execArgv: [] });
  const [[result]] = (await Promise.all([once(thread, 'message'), once(thread, 'exit')])) as [[LoadResult], unknown];
  if ('refusal' in result) throw new Refusal(result.refusal);
  return result;
}
