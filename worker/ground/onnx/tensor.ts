/** ONNX's number for each element type, and its size in bytes. */
export const elementTypes = {
  float32: { code: 1, bytes: 4 },
  uint8: { code: 2, bytes: 1 },
  int8: { code: 3, bytes: 1 },
  int32: { code: 6, bytes: 4 },
  int64: { code: 7, bytes: 8 },
  float16: { code: 10, bytes: 2 },
  float64: { code: 11, bytes: 8 },
  bfloat16: { code: 16, bytes: 2 },
} as const;

export type ElementType = keyof typeof elementTypes;
export type FloatType = 'float32' | 'float16' | 'bfloat16';
export type HostArray = Float32Array | Float64Array | Int32Array | BigInt64Array | Uint8Array;

/** A view of memory that someone else owns: an array on the host, or an address on the session's device. */
export interface Tensor<Data extends HostArray | bigint = HostArray | bigint> {
  type: ElementType;
  shape: number[];
  data: Data;
}

export function byteLength({ type, shape }: Pick<Tensor, 'type' | 'shape'>): number {
  return shape.reduce((bytes, length) => bytes * length, elementTypes[type].bytes as number);
}

/** Wraps an array, by default as a vector. */
export function hostTensor<Data extends HostArray>(data: Data, shape = [data.length]): Tensor<Data> {
  if (data instanceof Float32Array) return { type: 'float32', shape, data };
  if (data instanceof Float64Array) return { type: 'float64', shape, data };
  if (data instanceof Int32Array) return { type: 'int32', shape, data };
  return { type: data instanceof BigInt64Array ? 'int64' : 'uint8', shape, data };
}

export function int64s(values: number[], shape = [values.length]): Tensor<BigInt64Array> {
  const data = new BigInt64Array(values.length);
  for (let at = 0; at < values.length; at++) if (values[at]) data[at] = BigInt(values[at] as number);
  return hostTensor(data, shape);
}

/** One float for each row, shaped to broadcast along it. */
export function column(values: number[]): Tensor<Float32Array> {
  return hostTensor(new Float32Array(values), [values.length, 1]);
}
