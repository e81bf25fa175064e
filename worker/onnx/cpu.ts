import { freemem } from 'node:os';
import koffi from 'koffi';
import { loadLibrary } from './c-api.js';
import type { Device, StridedCopy } from './device.js';
import { keepPagesSmall } from './pages.js';

const alignment = 4096n;

// V8 counts every view of native memory as newly allocated, so copying through views sets off full collections.
const memcpy = loadLibrary(process.platform === 'win32' ? 'msvcrt.dll' : null).func(
  'void memcpy(void *, void *, size_t)',
);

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
      for (let row = 0; row < rows; row++) memcpy(to + BigInt(row * pitch), from + BigInt(row * pitch), bytes);
    }
  }

  close(): void {
    for (const address of this.#allocations.splice(0)) koffi.free(address);
  }
}
