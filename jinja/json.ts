// Python's json.loads and json.dumps: 1.0 is a float, integers keep every digit, and keys keep their order.
import { readExactly } from '../json/exact.js';
import { order } from './comparison.js';
import { floatText } from './printing.js';
import { Collection, Dict, misuse, textOf, type Value } from './values.js';

export function loads(text: string): Value {
  return readExactly<Value>(text, { integer: BigInt, object: (members) => new Dict(members) });
}

export interface DumpOptions {
  ensureAscii: boolean;
  indent: string | undefined;
  separators: string[] | undefined;
  sortKeys: boolean;
}

export function dumps(value: Value, options: DumpOptions, depth = 0): string {
  const text = textOf(value);
  if (text !== undefined) return quote(text, options);
  if (typeof value === 'number' && Number.isFinite(value)) return floatText(value);
  if (typeof value !== 'function' && (typeof value !== 'object' || value === null)) return String(value);

  const { indent, separators: [comma, colon] = [indent === undefined ? ', ' : ',', ': '] } = options;
  const enclose = (open: string, items: string[], close: string) => {
    if (indent === undefined || items.length === 0) return open + items.join(comma) + close;
    const margin = `\n${indent.repeat(depth)}`;
    return open + items.map((item) => margin + indent + item).join(comma) + margin + close;
  };
  const inner = (item: Value) => dumps(item, options, depth + 1);
  if (Array.isArray(value)) return enclose('[', value.map(inner), ']');
  if (value instanceof Collection && value.type === 'tuple') return enclose('[', value.items.map(inner), ']');
  if (!(value instanceof Dict)) throw misuse('tojson cannot write', value);
  const entries = value.entries();
  if (options.sortKeys) entries.sort(([a], [b]) => order(a, b));
  const members = entries.map(([key, item]) => {
    if (key instanceof Collection) throw misuse('tojson cannot write a key that is a', key);
    return quote(textOf(key) ?? inner(key), options) + colon + inner(item);
  });
  return enclose('{', members, '}');
}

function quote(text: string, { ensureAscii }: DumpOptions): string {
  const quoted = JSON.stringify(text);
  return ensureAscii
    ? quoted.replace(/[^ -~]/g, (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, '0')}`)
    : quoted;
}
