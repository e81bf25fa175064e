// What the C kernels and the TypeScript ones have in common.
import type { CustomOperator } from '../../ground/onnx/custom-operators.js';
import type { FloatType } from '../../ground/onnx/tensor.js';

/** How many tokens a block of the cache holds, as in c/attention.c. */
export const blockSize = 64;

/** By their numbers in c/matrix.h. */
export const matrixTypes = ['float32', 'float16', 'bfloat16', 'int8'] as const;

/** A matrix starts with these five as 32-bit integers, in 64 bytes. How the weights lie after it is up to the kernels. */
export interface MatrixHeader {
  type: (typeof matrixTypes)[number];
  outputs: number;
  inputs: number;
  /** It has twice as many rows as outputs: every gate, and then every value. */
  gated: boolean;
  /** It is a stack of this many matrices, such as one for each expert, whose rows follow each other. */
  members?: number;
}

export const headerBytes = 64;

export function encodeHeader({ type, outputs, inputs, gated, members = 1 }: MatrixHeader): Uint32Array {
  return Uint32Array.of(matrixTypes.indexOf(type), outputs, inputs, Number(gated), members);
}

/** The comments on the exported functions in c/ list each operator's inputs. */
export interface Kernels
  extends Record<'embed' | 'linear' | 'attention' | 'gatedDelta' | 'route' | 'experts', CustomOperator['compute']> {
  matrixBytes(header: MatrixHeader): number;
  /** Writes `count` rows, from row `first` on, into a matrix that has its header and is otherwise zero. */
  packRows(matrix: bigint, first: number, count: number, stored: FloatType, rows: Uint8Array): void;
}
