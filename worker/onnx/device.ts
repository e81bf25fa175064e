import type { Gpu } from './runtime.js';
import type { FloatType } from './tensor.js';

/** A copy of `rows` runs of `bytes` bytes each, which lie `pitch` bytes apart on both sides. */
export interface StridedCopy {
  from: bigint;
  to: bigint;
  bytes: number;
  rows: number;
  pitch: number;
}

/** All that differs between the CPU and CUDA. Its memory belongs to no session, and so outlives a weight update. */
export interface Device {
  /** `cpu` or `cuda:0`. */
  readonly name: string;
  readonly gpu: Gpu;
  /** The type to compute in, for weights that are stored as `stored`. */
  precision(stored: FloatType): FloatType;
  freeMemory(): number;
  /** Zeroed memory that lasts until `close`. */
  allocate(bytes: number): bigint;
  /** Returns once every copy is complete. */
  copy(copies: StridedCopy[]): void;
  close(): void;
}
