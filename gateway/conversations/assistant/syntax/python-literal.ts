// Reads a Python literal, or JSON, or a mixture of them, as JSON text. Numbers keep their digits.
import { limits } from '../../../ground/limits.js';
import { type Reading, TextCursor } from './text-cursor.js';

const constants = new Map(
  Object.entries({ True: 'true', False: 'false', None: 'null', true: 'true', false: 'false', null: 'null' }),
);
const escapes: Record<string, string> = { n: '\n', t: '\t', r: '\r', b: '\b', f: '\f', v: '\v', a: '\x07', '\n': '' };
const closers: Record<string, string> = { '[': ']', '(': ')', '{': '}' };

/** A whole text as JSON, if it is one literal. */
export function literalToJson(text: string): string | undefined {
  return TextCursor.read(text, function* (input) {
    const value = yield* readLiteral(input);
    return (yield* input.endsWithin()) ? value : undefined;
  });
}

export function* readLiteral(input: TextCursor, depth = 0): Reading<string | undefined> {
  const opener = yield* input.eat('[', '(', '{');
  if (opener) return depth < limits.jsonDepth ? yield* readItems(input, opener, depth + 1) : undefined;
  yield* input.span(/^\s+/);
  const word = yield* input.span(/^[\w.+-]+/);
  if (!/^[rfu]?$/.test(word)) return constants.get(word) ?? numberToJson(word);
  const quote = yield* input.eat('"""', "'''", '"', "'");
  if (!quote) return undefined;
  let body = '';
  for (;;) {
    const { text, marker }: { text: string; marker?: string } = yield* input.upTo(quote, '\\');
    if (!marker) return undefined;
    body += text;
    input.take(marker.length);
    if (marker === quote) return JSON.stringify(word === 'r' ? body : unescaped(body));
    yield* input.next();
    body += marker + input.take(1);
  }
}

function* readItems(input: TextCursor, opener: string, depth: number): Reading<string | undefined> {
  const closer = closers[opener] as string;
  const items: string[] = [];
  let members = 0;
  let commas = 0;
  while (!(yield* input.eat(closer))) {
    let item = commas === items.length ? yield* readLiteral(input, depth) : undefined;
    if (item && opener === '{' && (yield* input.eat(':'))) {
      const value = yield* readLiteral(input, depth);
      item = value && `${item.startsWith('"') ? item : JSON.stringify(item)}: ${value}`;
      members++;
    }
    if (!item) return undefined;
    items.push(item);
    if (yield* input.eat(',')) commas++;
  }
  if (opener === '{' && members === items.length) return `{${items.join(', ')}}`;
  if (opener === '(' && items.length === 1 && commas === 0) return items[0];
  return members === 0 ? `[${items.join(', ')}]` : undefined;
}

function numberToJson(word: string): string | undefined {
  const [, sign, whole = '', fraction, exponent = ''] =
    /^([+-]?)(?=\.?\d)(\d*)(?:\.(\d*))?(e[+-]?\d+)?$/i.exec(word.replace(/(?<=\d)_(?=\d)/g, '')) ?? [];
  if (sign === undefined) return undefined;
  const decimals = fraction === undefined ? '' : `.${fraction || 0}`;
  return `${sign.replace('+', '')}${whole.replace(/^0+/, '') || 0}${decimals}${exponent}`;
}

function unescaped(body: string): string {
  return body.replace(/\\(x\p{AHex}{2}|u\p{AHex}{4}|U00(?:0\p{AHex}|10)\p{AHex}{4}|[0-7]{1,3}|.)/gsu, (all, code) => {
    if (/^[0-7]/.test(code)) return String.fromCodePoint(Number.parseInt(code, 8));
    if (/^[xuU]./.test(code)) return String.fromCodePoint(Number.parseInt(code.slice(1), 16));
    return escapes[code] ?? (`\\'"`.includes(code) ? code : all);
  });
}
