// Python's equality, order and membership.
import { Collection, Dict, expectText, iterate, misuse, numberOf, textOf, Undefined, type Value } from './values.js';

/** The items of two lists, or of two collections of one type. */
function alike(a: Value, b: Value): [Value[], Value[]] | undefined {
  if (Array.isArray(a) && Array.isArray(b)) return [a, b];
  return a instanceof Collection && b instanceof Collection && a.type === b.type ? [a.items, b.items] : undefined;
}

export function equal(a: Value, b: Value): boolean {
  if (a === b) return true;
  if (textOf(a) !== undefined) return textOf(a) === textOf(b);
  const x = numberOf(a);
  const y = numberOf(b);
  if (x !== undefined) return y !== undefined && x <= y && x >= y;
  if (a instanceof Dict && b instanceof Dict) {
    const inB = ([key, value]: [Value, Value]) => b.get(key) !== undefined && equal(value, b.get(key) as Value);
    return a.size === b.size && a.entries().every(inB);
  }
  const lists = alike(a, b);
  if (!lists) return a instanceof Undefined && b instanceof Undefined;
  const [left, right] = lists;
  if (left.length !== right.length) return false;
  if (a instanceof Collection && !a.indexable)
    return a.type !== 'dict_values' && left.every((item) => contains(b, item));
  return left.every((item, at) => equal(item, right[at] as Value));
}

/** Negative if `a` is less, positive if it is greater, and NaN if a float is. */
export function order(a: Value, b: Value): number {
  const x = numberOf(a);
  const y = numberOf(b);
  if (x !== undefined && y !== undefined) return x < y ? -1 : x > y ? 1 : x <= y ? 0 : Number.NaN;
  const first = textOf(a);
  const second = textOf(b);
  // UTF-8 sorts by code point, which UTF-16 does not.
  if (first !== undefined && second !== undefined) return Buffer.compare(Buffer.from(first), Buffer.from(second));
  const lists = a instanceof Collection && a.type !== 'tuple' ? undefined : alike(a, b);
  if (!lists) throw misuse('cannot order', a, b);
  const [left, right] = lists;
  const at = left.findIndex((item, index) => index < right.length && !equal(item, right[index] as Value));
  return at < 0 ? left.length - right.length : order(left[at] as Value, right[at] as Value);
}

export function contains(container: Value, item: Value): boolean {
  const text = textOf(container);
  if (text !== undefined) return text.includes(expectText(item));
  if (container instanceof Dict) return container.get(item) !== undefined;
  for (const each of iterate(container)) if (equal(each, item)) return true;
  return false;
}

export const comparisons = {
  '==': equal,
  '!=': (a: Value, b: Value) => !equal(a, b),
  '<': (a: Value, b: Value) => order(a, b) < 0,
  '<=': (a: Value, b: Value) => order(a, b) <= 0,
  '>': (a: Value, b: Value) => order(a, b) > 0,
  '>=': (a: Value, b: Value) => order(a, b) >= 0,
  in: (a: Value, b: Value) => contains(b, a),
  'not in': (a: Value, b: Value) => !contains(b, a),
};
