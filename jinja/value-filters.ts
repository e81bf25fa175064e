// The filters that take one text or number.
import { calculate } from './arithmetic.js';
import { dumps } from './json.js';
import { escapeHtml, fixed, str } from './printing.js';
import { pythonStrip, WHITE_SPACE } from './python-strip.js';
import { splitLines, stringMethod } from './string-methods.js';
import {
  type Callable,
  Collection,
  Dict,
  expectIndex,
  expectText,
  isTrue,
  iterate,
  Markup,
  misuse,
  numberOf,
  textOf,
  Undefined,
  unsupported,
  type Value,
  withParameters,
} from './values.js';

const softStr = (value: Value) => (value instanceof Markup ? value : str(value));
const method = (text: string | Markup, name: string, ...args: Value[]) =>
  (stringMethod(text, name) as Callable)(args, new Map());
const ofText = (name: string) => withParameters('s', (value) => method(softStr(value), name));
const spaces = (width: Value) => textOf(width) ?? ' '.repeat(Math.max(expectIndex(width), 0));
const titleWords = new RegExp(`([^-({[<${WHITE_SPACE}])([^-({[<${WHITE_SPACE}]*)`, 'gu');

/** What Python's `float` gives, or undefined where it fails. */
function toFloat(value: Value): number | undefined {
  if (value instanceof Undefined) throw misuse('', value);
  const number = numberOf(value);
  if (number !== undefined) return Number(number);
  const text = numeral(value).replace(/^([+-]?)inf(inity)?$/i, '$1Infinity');
  if (/^[+-]?nan$/i.test(text)) return Number.NaN;
  return /^[+-]?(Infinity|(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?)$/.test(text) ? Number(text) : undefined;
}

function numeral(value: Value): string {
  const text = pythonStrip(textOf(value) ?? '', 'strip');
  if (/^[\p{Nd}.+-]*[^\P{Nd}\d][\p{Nd}.+-]*$/u.test(text)) throw unsupported('reading digits beyond ASCII as a number');
  return text.replace(/(?<=\d)_(?=\d)/g, '');
}

function toInteger(value: Value, otherwise: Value = 0n, base: Value = 10n): Value {
  if (base !== 10n) throw unsupported('int with a base');
  if (typeof value === 'bigint') return value;
  if (/^[+-]?\d+$/.test(numeral(value))) return BigInt(numeral(value));
  const number = toFloat(value);
  return number !== undefined && Number.isFinite(number) ? BigInt(Math.trunc(number)) : otherwise;
}

function round(value: Value, precision: Value = 0n, way: Value = 'common'): Value {
  const number = numberOf(value);
  const places = expectIndex(precision);
  if (number === undefined) throw misuse('cannot round', value);
  if (places < 0 || places > 20) throw unsupported(`rounding to ${places} places`);
  if (way === 'common')
    return typeof number === 'bigint' || !Number.isFinite(number) ? number : Number(fixed(number, places));
  if (way !== 'ceil' && way !== 'floor') throw new Error('the method of round must be common, ceil or floor');
  return (Math[way](Number(number) * 10 ** places) + 0) / 10 ** places;
}

function indent(value: Value, width: Value = 4n, first: Value = false, blank: Value = false): Value {
  const margin = spaces(width);
  const lines = splitLines(`${expectText(value)}\n`);
  const text = lines
    .map((line, at) => ((at === 0 ? isTrue(first) : line || isTrue(blank)) ? margin + line : line))
    .join('\n');
  return value instanceof Markup ? new Markup(text) : text;
}

function truncate(
  value: Value,
  length: Value = 255n,
  midWord: Value = false,
  end: Value = '...',
  leeway: Value = null,
): Value {
  if (typeof value !== 'string') throw unsupported('truncate on anything but a str');
  const points = [...value];
  const room = expectIndex(length) - [...expectText(end)].length;
  if (room < 0) throw new Error('the length for truncate is less than its end');
  if (points.length <= expectIndex(length) + expectIndex(leeway ?? 5n)) return value;
  const kept = points.slice(0, room).join('');
  return (isTrue(midWord) ? kept : kept.replace(/ [^ ]*$/, '')) + expectText(end);
}

const escaped = withParameters('s', (value) => new Markup(escapeHtml(value)));
const otherwise = withParameters('value default_value boolean', (value, fallback = '', ifFalse = false) =>
  value instanceof Undefined || (isTrue(ifFalse) && !isTrue(value)) ? fallback : value,
);

export const valueFilters: Record<string, Callable> = {
  default: otherwise,
  d: otherwise,
  string: withParameters('value', softStr),
  safe: withParameters('value', (value) => new Markup(str(value))),
  escape: escaped,
  e: escaped,
  forceescape: withParameters('value', (value) => new Markup(escapeHtml(str(value)))),
  upper: ofText('upper'),
  lower: ofText('lower'),
  capitalize: ofText('capitalize'),
  title: withParameters('s', (value) =>
    str(value).replace(titleWords, (_, first: string, rest: string) => first.toUpperCase() + rest.toLowerCase()),
  ),
  trim: withParameters('value chars', (value, characters = null) => method(softStr(value), 'strip', characters)),
  center: withParameters('value width', (value, width = 80n) => method(softStr(value), 'center', width)),
  replace: withParameters('s old new count', (value, old, added, count = null) =>
    method(str(value), 'replace', str(old), str(added), count ?? -1n),
  ),
  format: ([value, ...args], keywords) =>
    calculate('%', softStr(value as Value), keywords.size > 0 ? new Dict(keywords) : new Collection('tuple', args)),
  indent: withParameters('s width first blank', indent),
  truncate: withParameters('s length killwords end leeway', truncate),
  wordcount: withParameters('s', (value) => BigInt(str(value).match(/[\p{L}\p{N}_]+/gu)?.length ?? 0)),
  int: withParameters('value default base', toInteger),
  float: withParameters('value default', (value, fallback = 0) => toFloat(value) ?? fallback),
  round: withParameters('value precision method', round),
  abs: withParameters('x', (value) => {
    const number = numberOf(value);
    if (number === undefined) throw misuse('there is no absolute value of', value);
    return typeof number === 'number' ? Math.abs(number) : number < 0 ? -number : number;
  }),
  // transformers puts json.dumps in the place of jinja2's own.
  tojson: withParameters(
    'x ensure_ascii indent separators sort_keys',
    (value, ascii = false, width = null, separators = null, sort = false) =>
      dumps(value, {
        ensureAscii: isTrue(ascii),
        indent: width === null ? undefined : spaces(width),
        separators: separators === null ? undefined : [...iterate(separators)].map(expectText),
        sortKeys: isTrue(sort),
      }),
  ),
};
