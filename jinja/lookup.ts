// `a.b`, `a[b]` and `a[b:c]`, as in the sandbox that transformers renders in.
import { equal } from './comparison.js';
import { str } from './printing.js';
import { stringMethod } from './string-methods.js';
import {
  Attributes,
  type Callable,
  Collection,
  codePoints,
  Dict,
  expectIndex,
  isHashable,
  Markup,
  misuse,
  numberOf,
  textOf,
  tuple,
  typeName,
  Undefined,
  unsupported,
  type Value,
  withParameters,
} from './values.js';

const MUTATORS = {
  dict: new Set(['clear', 'pop', 'popitem', 'setdefault', 'update']),
  list: new Set(['append', 'clear', 'extend', 'insert', 'pop', 'remove', 'reverse', 'sort']),
};
const NUMBER_ATTRIBUTES = /^(real|imag|numerator|denominator|conjugate|is_integer|bit_length|bit_count|hex)$/;

export const pairsOf = (dict: Dict) => dict.entries().map((pair) => tuple(...pair));

function dictMethod(dict: Dict, name: string): Callable | undefined {
  const view = (type: Collection['type'], items: () => Value[]) =>
    withParameters('', () => new Collection(type, items()));
  if (name === 'get')
    return withParameters('key default', (key, otherwise = null) =>
      dict.get(key) === undefined ? otherwise : (dict.get(key) as Value),
    );
  if (name === 'items') return view('dict_items', () => pairsOf(dict));
  if (name === 'keys') return view('dict_keys', () => dict.entries().map(([key]) => key));
  if (name === 'values') return view('dict_values', () => dict.entries().map(([, value]) => value));
  return name === 'copy' ? withParameters('', () => dict) : undefined;
}

function listMethod(items: Value[], name: string): Callable | undefined {
  if (name === 'count')
    return withParameters('value', (value) => BigInt(items.filter((item) => equal(item, value)).length));
  if (name !== 'index') return undefined;
  return withParameters('value', (value) => {
    const at = items.findIndex((item) => equal(item, value));
    if (at < 0) throw new Error('the value is not in the list');
    return BigInt(at);
  });
}

/** What Python's `getattr` finds. */
export function ownAttribute(owner: Value, name: string): Value | undefined {
  if (owner instanceof Undefined) throw misuse('', owner);
  if (owner instanceof Attributes) return owner.fields.get(name);
  if (typeof owner === 'string' || owner instanceof Markup) return stringMethod(owner, name);
  const type = typeName(owner);
  if ((type === 'dict' || type === 'list') && MUTATORS[type].has(name))
    return new Undefined(`a template may not change a ${type}, as ${name} does`);
  if (owner instanceof Dict) return dictMethod(owner, name);
  if (Array.isArray(owner)) return name === 'copy' ? withParameters('', () => owner) : listMethod(owner, name);
  if (owner instanceof Collection && owner.indexable) return listMethod(owner.items, name);
  if (numberOf(owner) !== undefined && NUMBER_ATTRIBUTES.test(name))
    throw unsupported(`the attribute ${name} of a number`);
  return undefined;
}

/** The items of what takes an index, and a way to make another of its type. */
function sequenceOf(owner: Value): [items: ArrayLike<Value>, remake: (items: Value[]) => Value] | undefined {
  const text = textOf(owner);
  if (text !== undefined)
    return [codePoints(text), (items) => (owner instanceof Markup ? new Markup(items.join('')) : items.join(''))];
  if (Array.isArray(owner)) return [owner, (items) => items];
  return owner instanceof Collection && owner.indexable
    ? [owner.items, (items) => new Collection(owner.type, items)]
    : undefined;
}

export const isIndexable = (value: Value) => sequenceOf(value) !== undefined;

function ownItem(owner: Value, key: Value): Value | undefined {
  if (owner instanceof Undefined) throw misuse('', owner);
  if (owner instanceof Dict) return isHashable(key) ? owner.get(key) : undefined;
  const index = numberOf(key);
  const [items] = (typeof index === 'bigint' && sequenceOf(owner)) || [];
  const item = items?.[Number(index) + (Number(index) < 0 ? items.length : 0)];
  return owner instanceof Markup && item ? new Markup(item as string) : item;
}

const absent = (owner: Value, key: Value) =>
  new Undefined(`this ${typeName(owner)} has no '${typeof key === 'object' ? typeName(key) : str(key)}'`);

/** A method comes before an item of the same name. */
export function getAttribute(owner: Value, name: string): Value {
  const attribute = ownAttribute(owner, name);
  const found = attribute === undefined ? ownItem(owner, name) : attribute;
  return found === undefined ? absent(owner, name) : found;
}

/** An item comes before a method of the same name. */
export function getItem(owner: Value, key: Value): Value {
  const item = ownItem(owner, key);
  const name = textOf(key);
  const found = item === undefined && name !== undefined ? ownAttribute(owner, name) : item;
  return found === undefined ? absent(owner, key) : found;
}

/** jinja2 fails on a slice of the wrong types, unless all its parts are constants, when it gives an undefined value. */
export function getSlice(owner: Value, start: Value, stop: Value, stride: Value): Value {
  const sequence = sequenceOf(owner);
  if (owner instanceof Undefined) throw misuse('cannot slice', owner);
  if (!sequence) throw unsupported(`A slice of ${typeName(owner)}`);
  const odd = [start, stop, stride].find((bound) => bound !== null && typeof numberOf(bound) !== 'bigint');
  if (odd !== undefined) throw unsupported(`A slice by ${typeName(odd)}`);
  const [items, remake] = sequence;
  const step = expectIndex(stride ?? 1n);
  if (step === 0) throw new Error('slice step cannot be zero');
  const [least, most] = step > 0 ? [0, items.length] : [-1, items.length - 1];
  const bound = (given: Value, usual: number) => {
    if (given === null) return usual;
    const at = expectIndex(given);
    return Math.min(Math.max(at < 0 ? at + items.length : at, least), most);
  };
  const [from, to] = step > 0 ? [bound(start, least), bound(stop, most)] : [bound(start, most), bound(stop, least)];
  return remake(
    Array.from({ length: Math.max(Math.ceil((to - from) / step), 0) }, (_, at) => items[from + at * step] as Value),
  );
}
