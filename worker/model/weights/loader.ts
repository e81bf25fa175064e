import { Piscina } from 'piscina';
import type { ModelConfig } from '../../architectures/config.js';
import { freeHost, type HostMemory } from '../../ground/onnx/host-memory.js';
import { Refusal } from '../../ground/refusal.js';
import type { AdapterOrder } from './adapter-packing.js';
import type { LoadResult, PackedWeights, WeightLayout } from './packing.js';

export interface LoadOrder {
  folder: string;
  config: ModelConfig;
  layout: WeightLayout;
}

/** Its thread starts with the first update, and waits a while for the next. */
const updates = new Piscina<LoadOrder, LoadResult>({
  filename: new URL('./loader-thread.js', import.meta.url).href,
  name: 'loadUpdate',
  minThreads: 0,
  maxThreads: 1,
  idleTimeout: 600_000,
  execArgv: [],
});

/** Reads, checks and packs an update on a thread of its own, so that the calling thread goes on serving. */
export async function loadWeights(order: LoadOrder): Promise<PackedWeights> {
  return unwrap(await updates.run(order));
}

/** The same for adapters. They are small and come often, so they never wait behind an update. */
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
