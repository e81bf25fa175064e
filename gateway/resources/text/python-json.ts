// A chat template must see and print JSON values as Python's Jinja does, or the prompt is not the trainer's.
import type { Node } from 'jsonc-parser';
import { Environment, type JinjaValue } from './jinja.js';

/** Integers as the client wrote them, which a double may not hold. */
const writtenIntegers = new WeakMap<JinjaValue, string>();

const scratch = new Environment();

/** The library exports no value classes, so values are made by its own conversion. */
export function jinjaValue(plain: unknown): JinjaValue {
  scratch.variables.clear();
  return scratch.set('value', plain);
}

/** What Python's json.loads would give a template: 1.0 is a float, and keys keep their order. */
export function fromJson(node: Node, text: string): JinjaValue {
  const value = convert(node, text);
  if (node.type !== 'string') value.toString = () => repr(value);
  return value;
}

function convert(node: Node, text: string): JinjaValue {
  const children = node.children ?? [];
  if (node.type === 'array')
    return Object.assign(jinjaValue([]), { value: children.map((item) => fromJson(item, text)) });
  if (node.type === 'object') {
    const pairs = children.map((property) => property.children as [Node, Node]);
    return Object.assign(jinjaValue({}), {
      value: new Map(pairs.map(([key, item]) => [key.value, fromJson(item, text)])),
    });
  }
  if (node.type !== 'number') return jinjaValue(node.value);
  const written = text.slice(node.offset, node.offset + node.length);
  if (/[.eE]/.test(written)) return Object.assign(jinjaValue(0.5), { value: node.value });
  const integer = jinjaValue(node.value);
  writtenIntegers.set(integer, written === '-0' ? '0' : written);
  return integer;
}

function formatNumber(number: JinjaValue): string {
  const value = number.value as number;
  if (number.type === 'IntegerValue') return writtenIntegers.get(number) ?? String(value);
  if (!Number.isFinite(value)) return String(value);
  const [digits, exponent] = value.toExponential().split('e') as [string, string];
  if (Number(exponent) < -4 || Number(exponent) >= 16)
    return `${digits}e${exponent[0]}${exponent.slice(1).padStart(2, '0')}`;
  if (Object.is(value, -0)) return '-0.0';
  return Number.isInteger(value) ? `${value}.0` : String(value);
}

/** The arguments of transformers' `tojson` filter, which are those of json.dumps. */
export interface DumpOptions {
  ensureAscii: boolean;
  indent: string | undefined;
  separators: [string, string] | undefined;
  sortKeys: boolean;
}

export function dumps(value: JinjaValue, options: DumpOptions, depth = 0): string {
  const { indent, separators: [comma, colon] = [indent === undefined ? ', ' : ',', ': '] } = options;
  const quote = (text: string) => {
    const quoted = JSON.stringify(text);
    if (!options.ensureAscii) return quoted;
    return quoted.replace(/[^ -~]/g, (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, '0')}`);
  };
  const enclose = (open: string, items: string[], close: string) => {
    if (indent === undefined || items.length === 0) return open + items.join(comma) + close;
    const margin = `\n${indent.repeat(depth)}`;
    return open + items.map((item) => margin + indent + item).join(comma) + margin + close;
  };

  const content = value.value;
  if (typeof content === 'string') return quote(content);
  if (typeof content === 'number') return formatNumber(value);
  if (typeof content === 'boolean') return String(content);
  if (Array.isArray(content))
    return enclose(
      '[',
      content.map((item) => dumps(item, options, depth + 1)),
      ']',
    );
  if (!(content instanceof Map)) return 'null';
  const entries = [...content];
  if (options.sortKeys) entries.sort(([a], [b]) => Buffer.compare(Buffer.from(a), Buffer.from(b)));
  return enclose(
    '{',
    entries.map(([key, item]) => quote(key) + colon + dumps(item, options, depth + 1)),
    '}',
  );
}

/** Python's repr, which is how a template prints a list or a mapping. */
function repr(value: JinjaValue): string {
  const content = value.value;
  if (typeof content === 'number') return formatNumber(value);
  if (typeof content === 'boolean') return content ? 'True' : 'False';
  if (Array.isArray(content)) return `[${content.map(repr).join(', ')}]`;
  if (content instanceof Map) {
    return `{${[...content].map(([key, item]) => `${repr(jinjaValue(key))}: ${repr(item)}`).join(', ')}}`;
  }
  if (typeof content !== 'string') return 'None';
  const escaped = JSON.stringify(content).slice(1, -1).replaceAll('\\"', '"');
  return content.includes("'") && !content.includes('"') ? `"${escaped}"` : `'${escaped.replaceAll("'", "\\'")}'`;
}
