import { once } from 'node:events';
import { Worker } from 'node:worker_threads';
import { Piscina } from 'piscina';
import type { ModelConfig } from '../checkpoint/config.js';
import { Refusal } from '../refusal.js';
import type { AdapterOrder } from './adapter-packing.js';
import type { LoadResult, PackedWeights, WeightLayout } from './packing.js';

export interface LoadOrder {
  folder: string;
  config: ModelConfig;
  layout: WeightLayout;
  /** The checkpoint is an update, which a trainer may have left half written. */
  update?: boolean;
}

/** Reads, checks and packs a checkpoint on a thread of its own, so that the calling thread goes on serving. */
export async function loadWeights(order: LoadOrder): Promise<PackedWeights> {
  const thread = new Worker(new URL('./loader-thread.js', import.meta.url), { workerData: order, execArgv: [] });
  const [[result]] = (await Promise.all([once(thread, 'message'), once(thread, 'exit')])) as [[LoadResult], unknown];
  return unwrap(result);
}

/** The same for adapters. They are small and come often, so their thread stays. */
export class AdapterLoader {
  readonly #thread = new Piscina<AdapterOrder, LoadResult>({
    filename: new URL('./adapter-packing.js', import.meta.url).href,
    name: 'loadAdapter',
    minThreads: 1,
    maxThreads: 1,
    execArgv: [],
  });

  async load(order: AdapterOrder): Promise<PackedWeights> {
    return unwrap(await this.#thread.run(order));
  }

  close(): Promise<void> {
    return this.#thread.close();
  }
}

function unwrap(result: LoadResult): PackedWeights {
  if ('refusal' in result) throw new Refusal(result.refusal);
  return result;
}
