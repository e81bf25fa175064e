// NumPy's .npy files, in which vLLM sends arrays as base64. Only little-endian, row-major ones are read.

export const dtypes = {
  uint8: { Array: Uint8Array, descr: '|u1' },
  uint16: { Array: Uint16Array, descr: '<u2' },
  int16: { Array: Int16Array, descr: '<i2' },
  int32: { Array: Int32Array, descr: '<i4' },
  uint32: { Array: Uint32Array, descr: '<u4' },
  float32: { Array: Float32Array, descr: '<f4' },
};

export type Dtype = keyof typeof dtypes;
export type Numbers = InstanceType<(typeof dtypes)[Dtype]['Array']>;

/** The magic string and version 1.0. The length of the rest of the header follows in two bytes. */
const MAGIC = Buffer.from('\x93NUMPY\x01\x00', 'latin1');
const HEADER_BYTES = 128;

/** The copy aligns the bytes. */
export const numbersOf = (bytes: Uint8Array, dtype: Dtype): Numbers =>
  new dtypes[dtype].Array(new Uint8Array(bytes).buffer);

/** What comes before the values of an array with two or more dimensions, as numbers of the array's own type. */
export function npyHeader(dtype: Dtype, shape: readonly number[]): Numbers {
  const header = Buffer.alloc(HEADER_BYTES, ' ');
  const start = header.writeUInt16LE(HEADER_BYTES - MAGIC.length - 2, MAGIC.copy(header));
  header.write(`{'descr': '${dtypes[dtype].descr}', 'fortran_order': False, 'shape': (${shape.join(', ')}), }`, start);
  header.write('\n', HEADER_BYTES - 1);
  return numbersOf(header, dtype);
}

export function readNpy(base64: string): { shape: number[]; values: Numbers } {
  const file = Buffer.from(base64, 'base64');
  const start = MAGIC.equals(file.subarray(0, MAGIC.length)) ? MAGIC.length + 2 + file.readUInt16LE(MAGIC.length) : 0;
  const header = /'descr': '(.+?)', 'fortran_order': False, 'shape': \((.*?)\)/.exec(file.toString('latin1', 0, start));
  const dtype = (Object.keys(dtypes) as Dtype[]).find((name) => dtypes[name].descr === header?.[1]);
  if (!dtype) throw new Error('An array is no .npy file of a known type.');
  return { shape: header?.[2]?.match(/\d+/g)?.map(Number) ?? [], values: numbersOf(file.subarray(start), dtype) };
}
