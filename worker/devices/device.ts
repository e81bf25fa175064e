import type { CustomOperator } from '../ground/onnx/custom-operators.js';
import type { Provider } from '../ground/onnx/provider.js';
import type { FloatType } from '../ground/onnx/tensor.js';
import type { Operators } from './operators.js';

/** A copy of one block of a buffer to another. */
export interface BlockCopy {
  from: number;
  to: number;
}

export interface OperatorOptions {
  /** On the CPU: auto, typescript, or one of the builds. */
  operators?: string;
  /** Where built libraries are kept. */
  operatorCache?: string;
  quantize?: 'int8';
}

export interface OperatorChoice {
  operators: Operators;
  warning?: string;
}

/** What decides how much memory a cache gets by default. Sizes are in bytes. */
export interface CacheNeeds {
  /** How many workers share the device. */
  workers: number;
  /** The share of a device's whole memory that they may take, if the user has given it. */
  utilization?: number;
  weightBytes: number;
  /** What the sampler takes for the most rows. */
  samplerBytes: number;
  /** What the cache takes beside its budget. */
  spareBytes: number;
  /** The budget that would hold a modest context. */
  modestBytes: number;
  /** The share of the cache that its largest tensor has. */
  largestShare: number;
}

/** Makes int8 copies of packed matrices, which the same operators read sooner. */
export interface Quantizer {
  /** The size of this matrix's copy. */
  bytes(matrix: bigint): number;
  write(matrix: bigint, copy: bigint): void;
}

/** A device's memory, which belongs to no session, and all else in which devices differ. */
export interface Device {
  /** `cpu`, `webgpu` or `cuda:0`. */
  readonly name: string;
  /** What its sessions run on. */
  readonly provider?: Provider;
  /** Its results are checked against transformers', and other devices' against its own. */
  readonly isReference?: boolean;
  /** A step that only decodes is so much faster that prompts should get steps of their own. */
  readonly decodesApart?: boolean;
  /** The cache gets what all else leaves, so the largest steps must have run before `cacheBudget` is right. */
  readonly budgetsLast?: boolean;
  /** The flag that raises `cacheBudget`, if there is one. */
  readonly budgetFlag?: string;
  /** Decode steps come in a few fixed shapes, with their inputs at fixed addresses, so that they can be replayed. */
  readonly replays?: boolean;
  /** It cannot run the sampler, so the logits come to the host. */
  readonly samplesOnHost?: boolean;
  /** For weights that are stored in this type. */
  operators(stored: FloatType, options: OperatorOptions): OperatorChoice;
  /** Operators that the sampler should use in place of onnxruntime's, if these come with any: `Best` and `Masses`. */
  samplerOperators?(operators: Operators): CustomOperator[] | undefined;
  quantizer?(operators: Operators): Quantizer | undefined;
  /** The bytes that the cache gets unless the user says otherwise. */
  cacheBudget(needs: CacheNeeds): number;
  /** What is free now, on a device whose `allocate` does not fail for want of it. */
  freeBytes?(): number;
  /** Zeroed memory that lasts until it is freed. Only on a device that `replays` may an offset be added to the result. */
  allocate(bytes: number): bigint;
  free(address: bigint): void;
  /** Copies from and to the host's memory. A device that reads the host's memory as it is has neither. */
  upload?(to: bigint, from: bigint | Uint8Array, bytes: number): void;
  /** Only one that `replays` can write into an array. */
  download?(to: bigint | Uint8Array, from: bigint, bytes: number): void;
  /** Makes each copy, in order, in each of the buffers. No copy reads a block that an earlier one writes. */
  copyWithin(buffers: bigint[], copies: BlockCopy[], blockBytes: number): void;
  /** Frees all its memory. It can be used again afterwards. */
  release(): void;
}
