import { Piscina } from 'piscina';
import type { SourceAddress } from '../../ground/checkpoint/source.js';
import { freeHost, type HostMemory } from '../../ground/onnx/host-memory.js';
import { Refusal } from '../../ground/refusal.js';
import type { LoadOrder, LoadResult } from './loader-thread.js';
import type { WeightSet } from './packing.js';

/**
 * Loads sets of one kind on a thread of its own, so that the calling thread goes on serving, and an adapter never waits
 * behind an update. Adapters are small and come often, so their thread is always ready, and the memory of the last one
 * is kept for the next.
 */
export class WeightLoader<Loaded extends WeightSet = WeightSet> {
  private readonly thread: Piscina<LoadOrder, LoadResult>;
  private spare?: HostMemory;

  constructor(private readonly order: Pick<LoadOrder, 'kind' | 'config' | 'layout'>) {
    this.thread = new Piscina({
      filename: new URL('./loader-thread.js', import.meta.url).href,
      minThreads: order.kind === 'adapter' ? 1 : 0,
      maxThreads: 1,
      idleTimeout: 600_000,
      execArgv: [],
    });
  }

  /** The caller must `free` the result. */
  async load(address: SourceAddress, merging?: LoadOrder['merging']): Promise<Loaded> {
    const { spare } = this;
    this.spare = undefined;
    const result = await this.thread.run({ ...this.order, address, spare, merging });
    if (spare && ('refusal' in result || result.memory.address !== spare.address)) freeHost(spare);
    if ('refusal' in result) throw new Refusal(result.refusal);
    return result as Loaded;
  }

  free({ memory }: WeightSet): void {
    if (this.spare) freeHost(this.spare);
    if (this.order.kind === 'adapter') this.spare = memory;
    else freeHost(memory);
  }

  async close(): Promise<void> {
    await this.thread.close();
    if (this.spare) freeHost(this.spare);
  }
}
