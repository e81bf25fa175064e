// Python's `%` and `str.format`, for texts, integers and fixed-point floats.
import { fixed, repr, str } from './printing.js';
import {
  Collection,
  codePoints,
  Dict,
  type Keywords,
  misuse,
  numberOf,
  textOf,
  Undefined,
  unsupported,
  type Value,
} from './values.js';

const RADIXES: Record<string, number> = { d: 10, i: 10, x: 16, X: 16, o: 8, b: 2 };

/** `align` is `<`, `>`, `^`, or `=` to pad after a sign. */
export function pad(text: string, width: number, align: string, fill = ' '): string {
  const room = Math.max(width - codePoints(text).length, 0);
  if (align === '=') return text.replace(/^[+\- ]?/, (sign) => sign + fill.repeat(room));
  const before = align === '>' ? room : align === '^' ? room >> 1 : 0;
  return fill.repeat(before) + text + fill.repeat(room - before);
}

function numberText(value: Value, type: string, precision: string | undefined, sign: string): string {
  const number = numberOf(value);
  if (number === undefined) throw misuse(`the format ${type} needs a number, not`, value);
  const radix = RADIXES[type];
  if (type !== 'f' && (!radix || precision))
    throw unsupported(`the number format ${precision ? `.${precision}` : ''}${type}`);
  const whole = () => (typeof number === 'bigint' ? number : BigInt(Math.trunc(number)));
  const text = radix ? whole().toString(radix) : fixed(Number(number), Number(precision ?? 6));
  return (text.startsWith('-') ? '' : sign) + (type === 'X' ? text.toUpperCase() : text);
}

const cut = (text: string, precision: string | undefined) =>
  precision ? [...text].slice(0, Number(precision)).join('') : text;

export function percentFormat(template: string, given: Value): string {
  const queue = given instanceof Collection && given.type === 'tuple' ? [...given.items] : [given];
  const field = /%(?:\(([^)]*)\))?([-+ 0]*)(\d*)(?:\.(\d+))?(.?)/gs;
  const text = template.replace(field, (whole, key: string | undefined, flags: string, width, precision, type) => {
    if (whole === '%%') return '%';
    if (!/[srdixXof]/.test(type)) throw unsupported(`the format ${whole}`);
    if (key !== undefined) queue.length = 0;
    const value = key === undefined ? queue.shift() : given instanceof Dict ? given.get(key) : undefined;
    if (value === undefined) throw new Error(`there is no argument for the format ${whole}`);
    if (/[sr]/.test(type))
      return pad(
        cut(type === 's' ? str(value) : repr(value), precision),
        Number(width),
        flags.includes('-') ? '<' : '>',
      );
    if (typeof value === 'number' && /[xXo]/.test(type)) throw misuse(`the format ${whole} needs an int, not`, value);
    const digits = numberText(value, type, precision, flags.match(/\+/)?.[0] ?? flags.match(/ /)?.[0] ?? '');
    if (flags.includes('-')) return pad(digits, Number(width), '<');
    return flags.includes('0') ? pad(digits, Number(width), '=', '0') : pad(digits, Number(width), '>');
  });
  // Python takes whatever has items for a mapping, which need not be used.
  const mapping = given instanceof Dict || Array.isArray(given) || given instanceof Undefined;
  if (queue.length > 0 && !mapping) throw new Error('not all arguments were used by the format');
  return text;
}

export function braceFormat(template: string, args: Value[], keywords: Keywords): string {
  let next = 0;
  return template.replace(/\{\{|\}\}|\{[^{}]*\}|[{}]/g, (whole) => {
    if (whole === '{{' || whole === '}}') return whole.slice(1);
    const [, name, conversion, spec = ''] = /^\{(\w*)(?:!([rs]))?(?::(.*))?\}$/s.exec(whole) ?? [];
    if (name === undefined) throw unsupported(`the format field ${whole}`);
    const value = /^\d*$/.test(name) ? args[name ? Number(name) : next++] : keywords.get(name);
    if (value === undefined) throw new Error(`there is no argument for the format field ${whole}`);
    const converted = conversion ? (conversion === 'r' ? repr : str)(value) : value;
    return spec ? withSpec(converted, spec) : str(converted);
  });
}

function withSpec(value: Value, spec: string): string {
  const parts = /^(?:(.)?([<>^]))?([+ ]?)(0?)(\d*)(,?)(?:\.(\d+))?([sdxXobf]?)$/su.exec(spec);
  if (!parts) throw unsupported(`the format :${spec}`);
  const [, fill, align, sign = '', zero, width, comma, precision, type = ''] = parts;
  const filler = fill ?? (zero || ' ');
  const text = textOf(value);
  if (text !== undefined && !sign && !comma && /^s?$/.test(type))
    return pad(cut(text, precision), Number(width), align ?? '<', filler);
  if ((typeof value === 'number' && type !== 'f') || (comma && (zero || /[xXob]/.test(type)))) {
    throw unsupported(`the format :${spec} of this value`);
  }
  const digits = numberText(value, type || 'd', precision, sign);
  const grouped = comma ? digits.replace(/\d+/, (whole) => whole.replace(/\B(?=(\d{3})+$)/g, ',')) : digits;
  return pad(grouped, Number(width), align ?? (zero ? '=' : '>'), filler);
}
