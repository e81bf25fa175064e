import type { Gpu } from './runtime.js';
import type { FloatType } from './tensor.js';

/** A copy between two places of one buffer that do not overlap. All are in bytes. */
export interface RangeCopy {
  from: number;
  to: number;
  bytes: number;
}

/** A device's memory, which belongs to no session. */
export interface Device {
  /** `cpu` or `cuda:0`. */
  readonly name: string;
  readonly gpu: Gpu;
  /** The type to compute in, for weights that are stored as `stored`. */
  precision(stored: FloatType): FloatType;
  freeMemory(): number;
  /** Zeroed memory that lasts until `close`. */
  allocate(bytes: number): bigint;
  /** Copies from the host's memory. A device that reads the host's memory as it is has no need to. */
  upload?(to: bigint, from: bigint | Uint8Array, bytes: number): void;
  /** Makes each copy, in order, in each of the buffers. Returns once all are complete. */
  copyWithin(buffers: bigint[], copies: RangeCopy[]): void;
  close(): void;
}
