// A tensor of floats whose shape is checked when it is opened, and whose values are checked as they are read.
import { widen } from '../onnx/floats.js';
import { byteLength, type FloatType } from '../onnx/tensor.js';
import { Refusal } from '../refusal.js';
import type { SourceTensor } from './source-tensor.js';

export interface ModelWeight {
  type: FloatType;
  shape: number[];
  /** Fills `bytes`, which start at a multiple of four in their buffer, from the tensor's byte `start` on. */
  read(bytes: Uint8Array, start: number): void;
  /** The checkpoint's own tensors by name, if it holds this one in another spelling. */
  pieces?: Map<string, ModelWeight>;
}

export const floatTypes: Record<string, FloatType> = { F32: 'float32', F16: 'float16', BF16: 'bfloat16' };

export function checkedWeight(name: string, shape: number[], tensor: SourceTensor): ModelWeight {
  const refuse = (fault: string) => new Refusal(`${name} in ${tensor.file} ${fault}.`);
  const type = floatTypes[tensor.dtype];
  if (!type) throw refuse(`has dtype ${tensor.dtype}, but only ${Object.keys(floatTypes).join(', ')} are supported`);
  if (`${tensor.shape}` !== `${shape}`) throw refuse(`has shape [${tensor.shape}], but the model needs [${shape}]`);
  if (tensor.bytes !== byteLength({ type, shape })) throw refuse(`has ${tensor.bytes} bytes, which is not its size`);
  return {
    type,
    shape,
    read(bytes, start) {
      tensor.read(bytes, start);
      if (!allFinite(bytes, type)) throw refuse('holds a non-finite value (NaN or infinity)');
    },
  };
}

/** The bits of the exponents in a 32-bit word. */
const exponentBits = { float32: 0x7f800000, bfloat16: 0x7f807f80, float16: 0x7c007c00 };

/** A value is NaN or infinite if all bits of its exponent are set. Adding one to the exponent then reaches the sign. */
export function allFinite(bytes: Uint8Array, type: FloatType): boolean {
  const words = new Int32Array(bytes.buffer, bytes.byteOffset, bytes.length >> 2);
  const exponents = exponentBits[type];
  const ones = exponents & ~(exponents << 1);
  const signs = (exponents << 1) & ~exponents;
  let carries = bytes.length % 4 ? (((bytes.at(-1) as number) << 8) | (bytes.at(-2) as number)) & exponents : 0;
  carries += ones;
  for (let at = 0; at < words.length; at++) carries |= (((words[at] as number) & exponents) + ones) | 0;
  return (carries & signs) === 0;
}

/** One weight of this shape, from pieces that are laid end to end. */
export function joinedWeight(shape: number[], pieces: Map<string, ModelWeight>): ModelWeight {
  const list = [...pieces.values()];
  const { type } = list[0] as ModelWeight;
  for (const [name, piece] of pieces) {
    if (piece.type !== type) throw new Refusal(`${name} is ${piece.type}, but the tensors beside it are ${type}.`);
  }
  const sizes = list.map(byteLength);
  const read = (bytes: Uint8Array, start: number) => {
    let first = -start;
    for (const [index, size] of sizes.entries()) {
      const from = Math.max(first, 0);
      const length = Math.min(first + size, bytes.length) - from;
      if (length > 0) {
        const part = from % 4 ? new Uint8Array(length) : bytes.subarray(from, from + length);
        list[index]?.read(part, from - first);
        if (from % 4) bytes.set(part, from);
      }
      first += size;
    }
  };
  return { type, shape, read, pieces };
}

/** A small weight plus a number, in float32. */
export function offsetWeight(weight: ModelWeight, offset: number): ModelWeight {
  const read = (bytes: Uint8Array, start: number) => {
    const sums = valuesOf(weight).map((value) => value + offset);
    bytes.set(new Uint8Array(sums.buffer, start, bytes.length));
  };
  return { type: 'float32', shape: weight.shape, read };
}

export function valuesOf(weight: ModelWeight): Float32Array {
  const bytes = new Uint8Array(byteLength(weight));
  weight.read(bytes, 0);
  return widen(weight.type, bytes);
}
