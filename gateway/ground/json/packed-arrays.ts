// Arrays in JSON as little-endian, row-major base64, which is encoded only as it is written.
import { type Dtype, dtypes, type Numbers, npyHeader } from '../../../proto/npy.js';
import { LazyText } from './stringify.js';

/** How many values are encoded at once. Base64 has no padding in the middle, so this is a multiple of three. */
const STRIDE = 3 * 2 ** 13;

/** The values of all parts, end to end and converted to `dtype`. They must not change until they have been written. */
export function base64Json(parts: Numbers[], dtype: Dtype): LazyText {
  return new LazyText(function* () {
    const size = parts.reduce((sum, { length }) => sum + length, 0);
    const staged = new dtypes[dtype].Array(Math.min(size, STRIDE));
    const encode = (count: number) =>
      Buffer.from(staged.buffer, 0, count * staged.BYTES_PER_ELEMENT).toString('base64');
    let filled = 0;
    yield '"';
    for (const part of parts) {
      for (let at = 0; at < part.length; ) {
        const piece = part.subarray(at, at + STRIDE - filled);
        staged.set(piece, filled);
        at += piece.length;
        filled = (filled + piece.length) % STRIDE;
        if (filled === 0) yield encode(STRIDE);
      }
    }
    yield `${encode(filled)}"`;
  });
}

/** Some readers look for the bytes of `data` as the first member. */
export const packedArray = (parts: Numbers[], shape: readonly number[], dtype: Dtype) => ({
  data: base64Json(parts, dtype),
  shape,
  dtype,
});

export const npyJson = (values: Numbers, shape: readonly number[], dtype: Dtype) =>
  base64Json([npyHeader(dtype, shape), values], dtype);
