import { freemem } from 'node:os';
import type { Device, RangeCopy } from './device.js';
import { allocateHost, copyBytes, freeHost, type HostMemory } from './host-memory.js';

export class Cpu implements Device {
  readonly name = 'cpu';
  readonly gpu = undefined;
  readonly #allocations: HostMemory[] = [];

  precision() {
    return 'float32' as const;
  }

  freeMemory(): number {
    const containerLimit = process.constrainedMemory() || Number.POSITIVE_INFINITY;
    return Math.min(freemem(), containerLimit - process.memoryUsage.rss());
  }

  allocate(bytes: number): bigint {
    const memory = allocateHost(bytes);
    this.#allocations.push(memory);
    return memory.address;
  }

  copyWithin(buffers: bigint[], copies: RangeCopy[]): void {
    for (const buffer of buffers) {
      for (const { from, to, bytes } of copies) copyBytes(buffer + BigInt(to), buffer + BigInt(from), bytes);
    }
  }

  close(): void {
    for (const memory of this.#allocations.splice(0)) freeHost(memory);
  }
}
