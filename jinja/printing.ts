// Python's str and repr.
import {
  Attributes,
  Collection,
  Dict,
  Markup,
  textOf,
  typeName,
  Undefined,
  unsupported,
  type Value,
} from './values.js';

export function str(value: Value): string {
  return textOf(value) ?? (value instanceof Undefined ? '' : repr(value));
}

export function repr(value: Value): string {
  if (value === null) return 'None';
  if (typeof value === 'boolean') return value ? 'True' : 'False';
  if (typeof value === 'bigint') return String(value);
  if (typeof value === 'number') return floatText(value);
  if (typeof value === 'string') return quoted(value);
  if (value instanceof Markup) return `Markup(${quoted(value.text)})`;
  if (value instanceof Undefined) return 'Undefined';
  if (Array.isArray(value)) return `[${value.map(repr).join(', ')}]`;
  if (value instanceof Dict)
    return `{${value
      .entries()
      .map((pair) => pair.map(repr).join(': '))
      .join(', ')}}`;
  if (value instanceof Attributes && value.fields instanceof Map) return `<Namespace ${repr(new Dict(value.fields))}>`;
  if (!(value instanceof Collection) || value.type === 'range') throw unsupported(`printing a ${typeName(value)}`);
  const { type, items } = value;
  return type === 'tuple'
    ? `(${items.map(repr).join(', ')}${items.length === 1 ? ',' : ''})`
    : `${type}(${repr(items)})`;
}

export function floatText(value: number): string {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? 'nan' : value < 0 ? '-inf' : 'inf';
  const [digits, exponent] = value.toExponential().split('e') as [string, string];
  if (Number(exponent) < -4 || Number(exponent) >= 16)
    return `${digits}e${exponent[0]}${exponent.slice(1).padStart(2, '0')}`;
  if (Object.is(value, -0)) return '-0.0';
  return Number.isInteger(value) ? `${value}.0` : String(value);
}

const NAMED_ESCAPES: Record<string, string> = { '\n': '\\n', '\r': '\\r', '\t': '\\t', '\\': '\\\\', ' ': ' ' };

/** A character as Python's escape for its code point. */
export function hexEscape(character: string): string {
  const point = character.codePointAt(0) as number;
  const [letter, width] = point < 0x100 ? ['x', 2] : point < 0x10000 ? ['u', 4] : ['U', 8];
  return `\\${letter}${point.toString(16).padStart(width, '0')}`;
}

function quoted(text: string): string {
  const quote = text.includes("'") && !text.includes('"') ? '"' : "'";
  const escaped = text.replace(/[\\\p{C}\p{Z}]/gu, (character) => NAMED_ESCAPES[character] ?? hexEscape(character));
  return quote + escaped.replaceAll(quote, `\\${quote}`) + quote;
}

const ENTITIES: Record<string, string> = { '&': '&amp;', '<': '&lt;', '>': '&gt;', '"': '&#34;', "'": '&#39;' };

/** The text of a value once it is part of marked text. */
export function escapeHtml(value: Value): string {
  return value instanceof Markup
    ? value.text
    : str(value).replace(/[&<>"']/g, (character) => ENTITIES[character] as string);
}

/** A float with so many decimals. A tie goes to the even digit, where `toFixed` rounds it up. */
export function fixed(value: number, places: number): string {
  if (!Number.isFinite(value)) return floatText(value);
  const size = Math.abs(value);
  const sign = value < 0 || Object.is(value, -0) ? '-' : '';
  if (size >= 1e21) return `${sign}${BigInt(size)}${(0).toFixed(places).slice(1)}`;
  const exact = size.toFixed(100);
  const end = exact.indexOf('.') + 1 + places;
  const kept = exact.slice(0, places > 0 ? end : end - 1);
  return sign + (/^50*$/.test(exact.slice(end)) && /[02468]$/.test(kept) ? kept : size.toFixed(places));
}
