import t from 'tap';
import { narrow, widen } from '#worker/ground/onnx/floats.js';

for (const [type, fractionBits, bias] of [
  ['float16', 10, 15],
  ['bfloat16', 7, 127],
]) {
  t.test(`${type} widens exactly, and narrows to the nearest or the even neighbour`, async (t) => {
    const infinity = (2 * bias + 1) << fractionBits;
    const codes = Uint16Array.from({ length: infinity }, (_, code) => code);
    const values = Float32Array.from(codes, (code) => {
      const [exponent, fraction] = [code >> fractionBits, (code % 2 ** fractionBits) / 2 ** fractionBits];
      return exponent ? (1 + fraction) * 2 ** (exponent - bias) : fraction * 2 ** (1 - bias);
    });
    const narrowed = (floats) => new Uint16Array(narrow(type, floats).buffer).join();
    const between = (share) => values.slice(1).map((upper, at) => values[at] + share * (upper - values[at]));
    const lower = codes.slice(0, -1);

    t.ok(widen(type, new Uint8Array(codes.buffer)).every((value, at) => value === values[at]));
    t.ok(narrowed(values.map((value) => -value)) === codes.map((code) => code | 0x8000).join());
    t.ok(narrowed(between(0.49)) === lower.join());
    t.ok(narrowed(between(0.5)) === lower.map((code) => code + (code % 2)).join());
    t.ok(narrowed(between(0.51)) === codes.slice(1).join());
  });
}
