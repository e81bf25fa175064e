import type { FloatType } from '../ground/onnx/tensor.js';

/** What a session runs on: a CUDA device's number, WebGPU's adapter, or undefined for the CPU. */
export type Gpu = number | 'webgpu' | undefined;

/** A copy of one block of a buffer to another. */
export interface BlockCopy {
  from: number;
  to: number;
}

/** In bytes. */
export interface Memory {
  total: number;
  free: number;
  /** What this process has taken. */
  held: number;
}

/** Some memory was not to be had. Nothing else is wrong, so less work may succeed. */
export class OutOfMemory extends Error {}

/** A device's memory, which belongs to no session. */
export interface Device {
  /** `cpu`, `webgpu` or `cuda:0`. */
  readonly name: string;
  readonly gpu: Gpu;
  /** Decode steps come in a few fixed shapes, with their inputs at fixed addresses, so that they can be replayed. */
  readonly replays?: boolean;
  /** It cannot run the sampler, so the logits come to the host. */
  readonly samplesOnHost?: boolean;
  /** The type to compute in, for weights that are stored as `stored`. */
  precision(stored: FloatType): FloatType;
  /** Undefined if the device does not tell. */
  memory(): Memory | undefined;
  /** Zeroed memory that lasts until it is freed. Only on a device that `replays` may an offset be added to the result. */
  allocate(bytes: number): bigint;
  free(address: bigint): void;
  /** Copies from and to the host's memory. A device that reads the host's memory as it is has neither. */
  upload?(to: bigint, from: bigint | Uint8Array, bytes: number): void;
  download?(to: bigint, from: bigint, bytes: number): void;
  /** Makes each copy, in order, in each of the buffers. No copy reads a block that an earlier one writes. */
  copyWithin(buffers: bigint[], copies: BlockCopy[], blockBytes: number): void;
  /** Frees all its memory. It can be used again afterwards. */
  release(): void;
}
