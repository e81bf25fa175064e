import { argumentsShape, memberStart, objectEnd, valueShape } from './listed-arguments.js';
import { Parameters } from './parameters.js';
import type { Piece } from './pieces.js';
import { readLiteral } from './python-literal.js';
import { regex, sequence } from './shapes.js';

const anyMember = String.raw`[a-zA-Z_]\w*=("([^"\\\n]|\\["\\nt])*"|-?(0|[1-9]\d*)(\.\d+)?|True|False|None)`;

/** Python's `(key=value, ...)`. A value says its own type. */
export const keywordArguments: Piece = {
  *read(input, call) {
    if (!(yield* input.eat('('))) return false;
    let count = 0;
    for (let more = true; !(yield* input.eat(')')); count++) {
      yield* input.span(/^\s+/);
      const key = yield* input.span(/^[^\s=(),"'<]+/);
      if (!more || !key || !(yield* input.eat('='))) return false;
      call.write(memberStart(key, count));
      const value = yield* readLiteral(input);
      if (!value) return false;
      call.write(value);
      more = Boolean(yield* input.eat(','));
    }
    call.write(objectEnd(count));
    return true;
  },
  shapes: (tool) => [
    '(',
    argumentsShape(Parameters.of(tool).forms, {
      one: (key, path) => sequence(`${key}=`, valueShape(Parameters.of(tool), path)),
      separator: ', ',
      any: regex(`(${anyMember}(, ${anyMember})*)?`),
    }),
    ')',
  ],
  markers: [],
};
