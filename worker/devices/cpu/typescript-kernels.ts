// The kernels as plain loops on one thread: the tests' reference, and what serves where there is no C compiler.
// A block of the cache is [token][KV head][channel].
import koffi from 'koffi';
import { widen } from '../../ground/onnx/floats.js';
import { copyBytes } from '../../ground/onnx/host-memory.js';
import { blockSize, headerBytes, type Kernels, matrixTypes } from './kernels.js';
import { experts, route } from './typescript-experts.js';
import { gatedDelta } from './typescript-gated-delta.js';
import { adaptersOf, matrixBytes, multiply, readMatrix } from './typescript-matrices.js';
import { dot, floats, integers, normalize, rowOf, sigmoid } from './typescript-vectors.js';

/** How many weights of a row share a scale in int8, as in c/matrix.h. */
const scaleGroup = 64;

export const typescriptKernels: Kernels = {
  matrixBytes,
  gatedDelta,
  route,
  experts,

  packRows(matrix, first, count, stored, rows) {
    const [type = 0, , inputs = 0]: Uint32Array = koffi.decode(matrix, 'uint32_t', 3);
    const values = widen(stored, rows);
    for (let row = 0; row < count && matrixTypes[type] === 'int8'; row++) {
      for (let at = 0; at < inputs; at += scaleGroup)
        roundToInt8(rowOf(values, row, inputs).subarray(at, at + scaleGroup));
    }
    copyBytes(matrix + BigInt(headerBytes + 4 * first * inputs), values, values.byteLength);
  },

  embed(context) {
    const ids = integers(context, 0);
    const { inputs, weights } = readMatrix(context.input(1));
    const y = context.output(0, ids.length, inputs);
    for (const [token, id] of ids.entries()) y.set(rowOf(weights, id, inputs), token * inputs);
  },

  linear(context) {
    const matrix = readMatrix(context.input(1));
    const { outputs, inputs } = matrix;
    const x = (floats(context, 0) as Float32Array).slice();
    const [epsilon = 0, scale = 1, gelu, outputEpsilon = 0] = floats(context, 2) as Float32Array;
    const [gain, bias, residual, outputGain] = [3, 4, 5, 8].map((index) => floats(context, index));
    const adapters = adaptersOf(context.input(6), context.input(7));
    const rows = x.length / inputs;
    const y = context.output(0, rows, outputs);
    context.output(1, 0, 0);
    for (let row = 0; row < rows; row++) {
      if (gain) normalize(rowOf(x, row, inputs), gain, epsilon);
      const products = multiply(matrix, rowOf(x, row, inputs), { adapter: adapters[row], bias, gelu: Boolean(gelu) });
      const branch = Float32Array.from(products, (value) => scale * value);
      if (outputGain) normalize(branch, outputGain, outputEpsilon);
      y.set(
        branch.map((value, at) => value + (residual?.[row * outputs + at] ?? 0)),
        row * outputs,
      );
    }
  },

  attention(context) {
    const [qkv, keys, values] = [0, 1, 2].map((index) => floats(context, index)) as Three<Float32Array>;
    const [bounds, starts, table] = [3, 4, 5].map((index) => integers(context, index)) as Three<Int32Array>;
    const settings = floats(context, 6) as Float32Array;
    const [heads = 0, kvHeads = 0, size = 0, window = 0, epsilon = 0, scale = 0, rotated = 0, gated = 0] = settings;
    const gates = gated * heads;
    const [cos, sin, queryGain, keyGain] = [7, 8, 9, 10].map((index) => floats(context, index));
    const y = context.output(0, bounds.at(-1) as number, heads * size);
    context.output(1, 0, 0);

    for (const [span, start] of starts.entries()) {
      const blocks = rowOf(table, span, table.length / starts.length);
      const cell = (position: number, kvHead: number) =>
        (((blocks[Math.floor(position / blockSize)] as number) * blockSize + (position % blockSize)) * kvHeads +
          kvHead) *
        size;
      const first = bounds[span] as number;
      const end = bounds[span + 1] as number;
      for (let token = first, position = start; token < end; token++, position++) {
        const row = rowOf(qkv, token, (heads + gates + 2 * kvHeads) * size);
        const headOf = (head: number) => rowOf(row, head + Math.min(head, gates), size);
        const prepared = (head: number, gain: Float32Array | undefined) => {
          const result = headOf(head).slice();
          if (gain) normalize(result, gain, epsilon);
          if (cos && sin) rotate(result, rowOf(cos, position, rotated / 2), rowOf(sin, position, rotated / 2));
          return result;
        };
        for (let kvHead = 0; kvHead < kvHeads; kvHead++) {
          keys.set(prepared(heads + kvHead, keyGain), cell(position, kvHead));
          values.set(headOf(heads + kvHeads + kvHead), cell(position, kvHead));
        }
        const length = Math.min(position + 1, window || Infinity);
        for (let head = 0; head < heads; head++) {
          const cells = Array.from({ length }, (_, back) =>
            cell(position - back, Math.floor((head * kvHeads) / heads)),
          );
          const mean = attend(prepared(head, queryGain), keys, values, cells, scale || 1 / Math.sqrt(size));
          const gate = (at: number) => (gated ? sigmoid(row[(2 * head + 1) * size + at] as number) : 1);
          rowOf(y, token * heads + head, size).set(mean.map((value, at) => value * gate(at)));
        }
      }
    }
  },
};

type Three<Item> = [Item, Item, Item];

function rotate(head: Float32Array, cos: Float32Array, sin: Float32Array): void {
  for (const [at, cosine] of cos.entries()) {
    const [a, b, sine] = [head[at], head[at + cos.length], sin[at]] as Three<number>;
    head[at] = a * cosine - b * sine;
    head[at + cos.length] = b * cosine + a * sine;
  }
}

/** The mean of the values at `cells`, weighted by the softmax of their keys' scores. */
function attend(
  query: Float32Array,
  keys: Float32Array,
  values: Float32Array,
  cells: number[],
  scale: number,
): Float64Array {
  const scores = cells.map((cell) => dot(query, 0, keys, cell, query.length) * scale);
  const peak = scores.reduce((a, b) => Math.max(a, b));
  const sums = new Float64Array(query.length);
  let total = 0;
  for (const [index, cell] of cells.entries()) {
    const weight = Math.exp((scores[index] as number) - peak);
    total += weight;
    for (let at = 0; at < sums.length; at++) sums[at] = (sums[at] as number) + weight * (values[cell + at] as number);
  }
  return sums.map((sum) => sum / total);
}

/** Moves each weight to the value that it has in int8. float32 holds only integers beside 1.5 × 2^23. */
function roundToInt8(group: Float32Array): void {
  const scale = Math.fround(group.reduce((peak, value) => Math.max(peak, Math.abs(value)), 2 ** -100) / 127);
  const rounder = 1.5 * 2 ** 23;
  group.set(group.map((value) => (Math.fround(Math.fround(value / scale) + rounder) - rounder) * scale));
}
