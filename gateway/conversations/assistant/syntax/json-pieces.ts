// Calls whose arguments are JSON, which comes back as the model wrote it.
import { parse } from 'jsonc-parser';
import { isObject, JsonDocument } from '../../../ground/json/document.js';
import { RawJson } from '../../../ground/json/stringify.js';
import type { Tool } from '../../../resources/text/conversation.js';
import { type Piece, readWords } from './pieces.js';
import { json } from './shapes.js';
import type { Reading, TextCursor } from './text-cursor.js';

/** Takes an object or a string, as far as its brackets and quotes tell. Undefined if it does not end. */
function* scan(input: TextCursor, sink?: (text: string) => void): Reading<string | undefined> {
  if (!(yield* input.peek('{', '"'))) return undefined;
  yield* input.span(/^\s+/);
  let text = '';
  let depth = 0;
  let inString = false;
  let escaped = false;
  while (yield* input.next()) {
    const { rest } = input;
    let length = 0;
    let closed = false;
    // No JSON has "<" outside a string. Stopping at a marker keeps one malformed call from swallowing the next.
    while (length < rest.length && !closed && (inString || rest[length] !== '<')) {
      const character = rest[length++];
      if (inString) {
        inString = escaped || character !== '"';
        escaped = !escaped && character === '\\';
      } else if (character === '"') inString = true;
      else if (character === '{' || character === '[') depth++;
      else if (character === '}' || character === ']') depth--;
      closed = depth === 0 && !inString;
    }
    if (length === 0) break;
    const piece = input.take(length);
    text += piece;
    sink?.(piece);
    if (closed) return text;
  }
  return undefined;
}

export function readJson(text: string | undefined): JsonDocument | undefined {
  try {
    return text === undefined ? undefined : new JsonDocument(text, 'A call');
  } catch {
    return undefined;
  }
}

/** The text of an object, which a model may have put into a string. */
function objectText(text: string | undefined): string | undefined {
  const value = readJson(text)?.value;
  const inner = typeof value === 'string' ? value.trim() || '{}' : text;
  return isObject(inner === text ? value : readJson(inner)?.value) ? inner?.replace(/[\r\n]/g, '') : undefined;
}

/** Arguments are an object, even where a tool's schema does not say so. */
function argumentsSchema({ parameters }: Tool): RawJson {
  if (!parameters) return new RawJson('{"type": "object", "properties": {}, "additionalProperties": false}');
  return Object.keys(JSON.parse(parameters.text)).length > 0 ? parameters : new RawJson('{"type": "object"}');
}

export const jsonArguments: Piece = {
  *read(input, call) {
    if (call.enforced) return (yield* scan(input, (text) => call.write(text))) !== undefined;
    // A marker or the model's own end in their place means that there are none.
    const none = (yield* input.peek('<', '```')) || ((yield* input.endsWithin()) && input.ending === 'token');
    const text = none && call.tool ? '{}' : objectText(yield* scan(input));
    if (text) call.write(text);
    return text !== undefined;
  },
  shapes: (tool) => [json(argumentsSchema(tool))],
  markers: [],
};

/** One object with the name and, under `key`, the arguments. An "id" in it counts if it matches `ids`. */
export function jsonCall(key: string, ids?: RegExp): Piece {
  return {
    *read(input, call) {
      if (call.enforced) {
        const quoted = (yield* readWords('{ "name" :', input)) && (yield* scan(input));
        if (!quoted || !(yield* readWords(`, "${key}" :`, input))) return false;
        call.name = String(parse(quoted));
        return (yield* jsonArguments.read(input, call)) && (yield* readWords('}', input));
      }
      // A list's bracket may have come in the place of the last brace.
      const document = readJson((yield* scan(input))?.replace(/]$/, '}'));
      if (!document || !isObject(document.value)) return false;
      const { name, id, type, ...fields } = document.value;
      const found = ['arguments', 'parameters'].find((each) => each in fields);
      if (typeof name !== 'string' || !name || (!found && Object.keys(fields).length > 0)) return false;
      const text = objectText((found && document.source([found])?.text) ?? '{}');
      call.name = name;
      if (typeof id === 'string' && ids?.test(id)) call.id = id;
      if (text) call.write(text);
      return text !== undefined;
    },
    shapes: (tool) => [`{"name": ${JSON.stringify(tool.name)}, "${key}": `, ...jsonArguments.shapes(tool), '}'],
    markers: [],
  };
}
