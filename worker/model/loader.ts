import { once } from 'node:events';
import { Worker } from 'node:worker_threads';
import { Piscina } from 'piscina';
import type { ModelConfig } from '../checkpoint/config.js';
import { freeHost, type HostMemory } from '../onnx/host-memory.js';
import { Refusal } from '../refusal.js';
import type { AdapterOrder } from './adapter-packing.js';
import type { LoadResult, PackedWeights, WeightLayout } from './packing.js';

export interface LoadOrder {
  folder: string;
  config: ModelConfig;
  layout: WeightLayout;
}

/** Reads, checks and packs an update on a thread of its own, so that the calling thread goes on serving. */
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

  /** A trainer's next adapter has the size of its last, so the last one's memory is kept for it. */
  #spare?: HostMemory;

  async load(order: AdapterOrder): Promise<PackedWeights> {
    const spare = this.#spare;
    this.#spare = undefined;
    const result = await this.#thread.run({ ...order, spare });
    if (spare && ('refusal' in result || result.memory.address !== spare.address)) freeHost(spare);
    return unwrap(result);
  }

  free({ memory }: PackedWeights): void {
    if (this.#spare) freeHost(this.#spare);
    this.#spare = memory;
  }

  async close(): Promise<void> {
    await this.#thread.close();
    if (this.#spare) freeHost(this.#spare);
  }
}

function unwrap(result: LoadResult): PackedWeights {
  if ('refusal' in result) throw new Refusal(result.refusal);
  return result;
}
