/** Packed arrays and .npy files, as a client or an engine would read and write them. */

const READERS = {
  uint8: ['readUInt8', 1],
  uint16: ['readUInt16LE', 2],
  int32: ['readInt32LE', 4],
  float32: ['readFloatLE', 4],
};

/** The numbers in some base64, in one list. */
export function numbersIn(data, dtype) {
  const bytes = Buffer.from(data, 'base64');
  const [read, size] = READERS[dtype];
  return Array.from({ length: bytes.length / size }, (_, at) => bytes[read](size * at));
}

/** An object with each of its packed arrays as a list, or a list of rows. */
export function unpacked(fields) {
  const unpack = ({ data, shape: [rows, width], dtype }) => {
    const values = numbersIn(data, dtype);
    if (values.length !== rows * (width ?? 1)) throw new Error(`${values.length} values for ${rows} rows`);
    return width === undefined ? values : Array.from({ length: rows }, () => values.splice(0, width));
  };
  return Object.fromEntries(Object.entries(fields).map(([name, value]) => [name, value.dtype ? unpack(value) : value]));
}

export const packedIds = (...rows) => ({
  data: Buffer.from(Int32Array.from(rows.flat()).buffer).toString('base64'),
  shape: [rows.length, rows[0].length],
  dtype: 'int32',
});

/** An array as numpy.save writes it, in base64. */
export function npyOf(values, descr, shape) {
  const header = `{'descr': '${descr}', 'fortran_order': False, 'shape': (${shape.join(', ')}), }`;
  const start = Buffer.from(`\x93NUMPY\x01\x00v\x00${header.padEnd(117)}\n`, 'latin1');
  return Buffer.concat([start, Buffer.from(values.buffer)]).toString('base64');
}

export const npyOfFloats = (rows) => npyOf(Float32Array.from(rows.flat()), '<f4', [rows.length, rows[0].length]);
