// Conversions between the floating-point types, which JavaScript has no arrays for.
import type { FloatType } from './tensor.js';

/** Exact. `bytes` start at a multiple of four in their buffer. */
export function widen(type: FloatType, { buffer, byteOffset, length }: Uint8Array): Float32Array {
  if (type === 'float32') return new Float32Array(buffer, byteOffset, length / 4);
  const halves = new Uint16Array(buffer, byteOffset, length / 2);
  const bits = new Int32Array(halves.length);
  const values = new Float32Array(bits.buffer);
  for (let at = 0; at < halves.length; at++) {
    const half = halves[at] as number;
    bits[at] = type === 'bfloat16' ? half << 16 : ((half & 0x8000) << 16) | ((half & 0x7fff) << 13);
    if (type === 'float16') values[at] = (values[at] as number) * 2 ** 112;
  }
  return values;
}

/** The bytes of finite `values` in another type, each rounded to the nearest, or on a tie to the even one. */
export function narrow(type: FloatType, values: Float32Array): Uint8Array {
  if (type === 'float32') return new Uint8Array(values.buffer, values.byteOffset, values.byteLength);
  const bits = new Int32Array(values.buffer, values.byteOffset, values.length);
  const halves = new Uint16Array(values.length);
  const rounded = (word: number, dropped: number) =>
    (word + (1 << (dropped - 1)) - 1 + ((word >> dropped) & 1)) >>> dropped;
  for (let at = 0; at < halves.length; at++) {
    const word = bits[at] as number;
    const sign = (word >>> 16) & 0x8000;
    const magnitude = word & 0x7fffffff;
    if (type === 'bfloat16') halves[at] = sign | rounded(magnitude, 16);
    else if (magnitude >= 113 << 23) halves[at] = sign | Math.min(rounded(magnitude - (112 << 23), 13), 0x7c00);
    // A subnormal counts units of 2^-24, and float32 rounds to those beside 0.5.
    else halves[at] = sign | ((Math.fround(Math.abs(values[at] as number) + 0.5) - 0.5) * 2 ** 24);
  }
  return new Uint8Array(halves.buffer);
}
