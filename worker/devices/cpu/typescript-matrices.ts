// Matrices as the kernels in TypeScript keep them: a header, and then float32 rows.
import koffi from 'koffi';
import { headerBytes, type MatrixHeader } from './kernels.js';
import { dot, sigmoid } from './typescript-vectors.js';

interface Matrix extends Required<Omit<MatrixHeader, 'type'>> {
  weights: Float32Array;
}

/** It adds `b` times `a` times the input. */
type Adapter = [a: Matrix, b: Matrix];

export function matrixBytes({ outputs, inputs, gated, members = 1 }: Omit<MatrixHeader, 'type'>): number {
  return headerBytes + 4 * members * inputs * outputs * (gated ? 2 : 1);
}

function decodeHeader([, outputs = 0, inputs = 0, gated, members = 0]: Uint32Array) {
  return { outputs, inputs, gated: Boolean(gated), members };
}

export function readMatrix(buffer: ArrayBuffer | undefined): Matrix {
  const header = decodeHeader(new Uint32Array(buffer as ArrayBuffer, 0, 5));
  return { ...header, weights: new Float32Array(buffer as ArrayBuffer, headerBytes) };
}

/** Each row's adapter, if it has one for this layer. The table has two addresses for each slot. */
export function adaptersOf(slots: ArrayBuffer | undefined, table: ArrayBuffer | undefined): (Adapter | undefined)[] {
  if (!slots || !table) return [];
  return Array.from(new Int32Array(slots), (slot) => {
    const addresses = [...new BigUint64Array(table, 16 * slot, 2)];
    const [a, b] = addresses.filter(Boolean).map((address) => {
      return readMatrix(koffi.view(address, matrixBytes(decodeHeader(koffi.decode(address, 'uint32_t', 5)))));
    });
    return a && b && [a, b];
  });
}

function rowsTimes({ outputs, inputs, gated, weights }: Matrix, member: number, x: Float32Array): Float64Array {
  const products = new Float64Array(gated ? 2 * outputs : outputs);
  for (let row = 0; row < products.length; row++) {
    products[row] = dot(x, 0, weights, (member * products.length + row) * inputs, inputs);
  }
  return products;
}

/** One row through a member of the stack, with the adapter and the bias, and through its gate. */
export function multiply(
  matrix: Matrix,
  x: Float32Array,
  { member = 0, adapter, bias, gelu }: { member?: number; adapter?: Adapter; bias?: Float32Array; gelu?: boolean },
): Float64Array {
  const change = adapter && rowsTimes(adapter[1], member, Float32Array.from(rowsTimes(adapter[0], member, x)));
  const y = rowsTimes(matrix, member, x).map((value, at) => value + (change?.[at] ?? 0) + (bias?.[at] ?? 0));
  if (!matrix.gated) return y;
  const opening = (gate: number) =>
    gelu ? (1 + Math.tanh(Math.sqrt(2 / Math.PI) * (gate + 0.044715 * gate ** 3))) / 2 : sigmoid(gate);
  return y.subarray(0, matrix.outputs).map((gate, at) => gate * opening(gate) * (y[matrix.outputs + at] as number));
}
