import { freemem } from 'node:os';
import koffi from 'koffi';
import type { Device, StridedCopy } from './device.js';
import { keepPagesSmall } from './pages.js';

const alignment = 4096n;

export class Cpu implements Device {
  readonly name = 'cpu';
  readonly gpu = undefined;
  readonly #allocations: bigint[] = [];

  precision() {
    return 'float32' as const;
  }

  freeMemory(): number {
    const containerLimit = process.constrainedMemory() || Number.POSITIVE_INFINITY;
    return Math.min(freemem(), containerLimit - process.memoryUsage.rss());
  }

  /** This is `calloc`, so a page costs nothing until it is written. */
  allocate(bytes: number): bigint {
    const address: bigint = koffi.alloc('uint8_t', bytes + Number(alignment));
    this.#allocations.push(address);
    const aligned = address + alignment - (address % alignment);
    keepPagesSmall(aligned, bytes);
    return aligned;
  }

  copy(copies: StridedCopy[]): void {
    for (const { from, to, bytes, rows, pitch } of copies) {
      const extent = (rows - 1) * pitch + bytes;
      const [source, target] = [koffi.view(from, extent), koffi.view(to, extent)];
      for (let offset = 0; offset < extent; offset += pitch) {
        new Uint8Array(target, offset, bytes).set(new Uint8Array(source, offset, bytes));
      }
    }
  }

  close(): void {
    for (const address of this.#allocations.splice(0)) koffi.free(address);
  }
}
