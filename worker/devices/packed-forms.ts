// How a checkpoint's rows become the bytes of one of the graph's parameters.
import { narrow, widen } from '../ground/onnx/floats.js';
import { copyBytes } from '../ground/onnx/host-memory.js';
import { byteLength, type FloatType, type Tensor } from '../ground/onnx/tensor.js';
import { kernelsOf } from './cpu/cpu-operators.js';
import { encodeHeader, type Kernels, type MatrixHeader } from './cpu/kernels.js';
import { type Parameter, stackedShape } from './model-graph.js';

/** One of the tensors that a parameter stacks. */
type Part = { type: FloatType; shape: number[] };

export interface Target extends Omit<Tensor, 'data'> {
  header?: Uint32Array;
  write(address: bigint, firstRow: number, count: number, stored: FloatType, rows: Uint8Array): void;
}

/** `library` is as in `Operators`. */
export function targetsFor(library: string | undefined): (parts: Part[], parameter: Parameter) => Target {
  const kernels = kernelsOf(library);
  return (parts, { form, interleaved }) =>
    typeof form === 'object' ? matrix(parts, form, kernels) : plain(parts, form, interleaved);
}

function matrix(parts: Part[], form: Exclude<Parameter['form'], string>, kernels: Kernels): Target {
  const shape = stackedShape(parts.map((part) => part.shape));
  const [rows, inputs] = shape.slice(-2) as [number, number];
  // Each of a stack's "rows" is a whole matrix.
  const [members, unit] = shape.length === 3 ? [shape[0], rows] : [1, 1];
  const common = parts.map(({ type }) => type).reduce((a, b) => (a === b ? a : 'float32'));
  const { gated, quantized } = form;
  const header: MatrixHeader = {
    type: quantized ? 'int8' : common,
    outputs: gated ? rows / 2 : rows,
    inputs,
    gated,
    members,
  };
  return {
    type: 'uint8',
    shape: [kernels.matrixBytes(header)],
    header: encodeHeader(header),
    write: (address, first, count, ...values) => kernels.packRows(address, first * unit, count * unit, ...values),
  };
}

function plain(parts: Part[], type: FloatType, interleaved = false): Target {
  const shape = stackedShape(parts.map((part) => part.shape));
  const rowBytes = byteLength({ type, shape: shape.slice(1) });
  return {
    type,
    shape,
    write(address, firstRow, _, stored, rows) {
      const converted = stored === type ? rows : narrow(type, widen(stored, rows));
      const ordered = interleaved ? interleave(converted, rowBytes, shape[1] as number) : converted;
      copyBytes(address + BigInt(firstRow * rowBytes), ordered, ordered.length);
    },
  };
}

function interleave(matrices: Uint8Array, matrixBytes: number, rows: number): Uint8Array {
  const result = new Uint8Array(matrices.length);
  const rowBytes = matrixBytes / rows;
  for (let start = 0; start < matrices.length; start += matrixBytes) {
    for (let row = 0; row < rows; row++) {
      const from = start + ((row % 2) * (rows / 2) + Math.floor(row / 2)) * rowBytes;
      result.set(matrices.subarray(from, from + rowBytes), start + row * rowBytes);
    }
  }
  return result;
}
