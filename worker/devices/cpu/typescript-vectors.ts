// What the kernels in TypeScript share: reading inputs, and arithmetic on rows.
import type { KernelContext } from '../../ground/onnx/custom-operators.js';

export function floats(context: KernelContext, index: number): Float32Array | undefined {
  const buffer = context.input(index);
  return buffer && new Float32Array(buffer);
}

export function integers(context: KernelContext, index: number): Int32Array {
  return new Int32Array(context.input(index) as ArrayBuffer);
}

export function rowOf<Values extends Float32Array | Int32Array>(values: Values, row: number, width: number): Values {
  return values.subarray(row * width, (row + 1) * width) as Values;
}

export function dot(a: Float32Array, aStart: number, b: Float32Array, bStart: number, length: number): number {
  let sum = 0;
  for (let at = 0; at < length; at++) sum += (a[aStart + at] as number) * (b[bStart + at] as number);
  return sum;
}

export function normalize(x: Float32Array, gain: Float32Array, epsilon: number): void {
  const factor = 1 / Math.sqrt(dot(x, 0, x, 0, x.length) / x.length + epsilon);
  x.set(x.map((value, at) => value * factor * (gain[at] as number)));
}

export const sigmoid = (x: number) => 1 / (1 + Math.exp(-x));
