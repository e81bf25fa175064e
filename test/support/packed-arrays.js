/** Packed arrays and .npy files, as a client or an engine would read and write them. */

const READERS = { int32: 'readInt32LE', float32: 'readFloatLE' };

/** An object with each of its packed arrays as a list, or a list of rows. */
export function unpacked(fields) {
  const unpack = ({ data, shape: [rows, width], dtype }) => {
    const bytes = Buffer.from(data, 'base64');
    const values = Array.from({ length: bytes.length / 4 }, (_, at) => bytes[READERS[dtype]](4 * at));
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

/** Rows of float32 as numpy.save writes them, in base64. */
export function npyOfFloats(rows) {
  const header = `{'descr': '<f4', 'fortran_order': False, 'shape': (${rows.length}, ${rows[0].length}), }`;
  const start = Buffer.from(`\x93NUMPY\x01\x00v\x00${header.padEnd(117)}\n`, 'latin1');
  return Buffer.concat([start, Buffer.from(Float32Array.from(rows.flat()).buffer)]).toString('base64');
}
