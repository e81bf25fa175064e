import { freemem, totalmem } from 'node:os';
import { allocateHost, copyBytes, freeHost, type HostMemory } from '../../ground/onnx/host-memory.js';
import type { BlockCopy, Device, Memory } from '../device.js';

export class Cpu implements Device {
  readonly name = 'cpu';
  readonly gpu = undefined;
  readonly #allocations = new Map<bigint, HostMemory>();

  precision() {
    return 'float32' as const;
  }

  memory(): Memory {
    const total = Math.min(totalmem(), process.constrainedMemory() || Number.POSITIVE_INFINITY);
    const held = process.memoryUsage.rss();
    return { total, free: Math.min(freemem(), total - held), held };
  }

  allocate(bytes: number): bigint {
    const memory = allocateHost(bytes);
    this.#allocations.set(memory.address, memory);
    return memory.address;
  }

  free(address: bigint): void {
    freeHost(this.#allocations.get(address) as HostMemory);
    this.#allocations.delete(address);
  }

  copyWithin(buffers: bigint[], copies: BlockCopy[], bytes: number): void {
    for (const at of buffers) {
      for (const { from, to } of copies) copyBytes(at + BigInt(to * bytes), at + BigInt(from * bytes), bytes);
    }
  }

  release(): void {
    for (const address of this.#allocations.keys()) this.free(address);
  }
}
