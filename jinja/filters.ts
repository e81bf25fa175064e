// The filters that take several items, and the list of all filters.
import { calculate } from './arithmetic.js';
import { order } from './comparison.js';
import { getItem, ownAttribute, pairsOf } from './lookup.js';
import { str } from './printing.js';
import { reversed } from './string-methods.js';
import { testNamed } from './tests.js';
import { valueFilters } from './value-filters.js';
import {
  type Callable,
  Dict,
  expectIndex,
  expectText,
  hashOf,
  isTrue,
  iterate,
  Lazy,
  lengthOf,
  Markup,
  misuse,
  textOf,
  Undefined,
  unsupported,
  type Value,
  withParameters,
} from './values.js';

const none = () => new Undefined('the sequence is empty');
const listOf = (value: Value) => [...iterate(value)];
/** jinja2's generators do nothing, and so fail in nothing, until they are read. */
const lazy = (parameters: string, items: (...args: Value[]) => Iterator<Value>) =>
  withParameters(parameters, (...args) => new Lazy(items(...args)));

/** Follows a path such as `function.name` or `parts.0`. */
function getter(path: Value, fallback: Value = null): (item: Value) => Value {
  const parts =
    textOf(path)
      ?.split('.')
      .map((part) => (/^\d+$/.test(part) ? BigInt(part) : part)) ?? (path === null ? [] : [path]);
  return (item) =>
    (parts as Value[]).reduce((owner, part) => {
      const found = getItem(owner, part);
      return fallback !== null && found instanceof Undefined ? fallback : found;
    }, item);
}

function sortKey(path: Value, caseSensitive: Value): (item: Value) => Value {
  const get = getter(path);
  return (item) => (isTrue(caseSensitive) ? undefined : textOf(get(item))?.toLowerCase()) ?? get(item);
}

function sorted(items: Value[], key: (item: Value) => Value, reverse: Value): Value[] {
  const sign = expectIndex(reverse) ? -1 : 1;
  const keyed = items.map((item): [Value, Value] => [key(item), item]);
  return keyed.sort(([a], [b]) => sign * order(a, b)).map(([, item]) => item);
}

const extreme = (sign: number) =>
  withParameters('value case_sensitive attribute', (value, caseSensitive = false, path = null) => {
    const items = listOf(value);
    const key = sortKey(path, caseSensitive);
    return items.length === 0
      ? none()
      : items.reduce((best, item) => (sign * order(key(item), key(best)) > 0 ? item : best));
  });

const selecting =
  (wanted: boolean, byAttribute: boolean): Callable =>
  ([value = null, ...args], keywords) => {
    function* chosen() {
      if (!isTrue(value)) return;
      const get = getter(byAttribute ? (args.shift() as Value) : null);
      const [name, ...rest] = args;
      for (const item of iterate(value)) {
        const verdict = name === undefined ? get(item) : testNamed(expectText(name))([get(item), ...rest], keywords);
        if (isTrue(verdict) === wanted) yield item;
      }
    }
    return new Lazy(chosen());
  };

const map: Callable = ([value = null, name, ...args], keywords) => {
  function* mapped() {
    if (!isTrue(value)) return;
    const path = name === undefined ? keywords.get('attribute') : undefined;
    const get = path === undefined ? undefined : getter(path, keywords.get('default'));
    for (const item of iterate(value)) yield get ? get(item) : filterNamed(expectText(name))([item, ...args], keywords);
  }
  return new Lazy(mapped());
};

const length = withParameters('obj', (value) => {
  const count = lengthOf(value);
  if (count === undefined) throw misuse('there is no length of', value);
  return BigInt(count);
});

const filters = new Map<string, Callable>(
  Object.entries({
    ...valueFilters,
    length,
    count: length,
    list: withParameters('value', listOf),
    first: withParameters('seq', (value) => {
      const [first = none()] = iterate(value);
      return first;
    }),
    last: withParameters('seq', (value) => {
      if (value instanceof Lazy) throw misuse('there is no last item of a', value);
      const last = listOf(value).at(-1);
      return last === undefined ? none() : value instanceof Markup ? new Markup(last as string) : last;
    }),
    reverse: withParameters('value', (value) => {
      if (typeof value === 'string') return reversed(value);
      if (value instanceof Markup) return new Markup(reversed(value.text));
      return value instanceof Lazy ? listOf(value).reverse() : new Lazy(listOf(value).reverse().values());
    }),
    join: withParameters('value d attribute', (value, between = '', path = null) =>
      listOf(value).map(getter(path)).map(str).join(str(between)),
    ),
    sum: withParameters('iterable attribute start', (value, path = null, start = 0n) =>
      listOf(value)
        .map(getter(path))
        .reduce((sum, item) => calculate('+', sum, item), start),
    ),
    min: extreme(-1),
    max: extreme(1),
    sort: withParameters(
      'value reverse case_sensitive attribute',
      (value, reverse = false, caseSensitive = false, paths = null) => {
        const keys = (textOf(paths)?.split(',') ?? [paths]).map((path) => sortKey(path, caseSensitive));
        return sorted(listOf(value), (item) => keys.map((key) => key(item)), reverse);
      },
    ),
    dictsort: withParameters(
      'value case_sensitive by reverse',
      (value, caseSensitive = false, by = 'key', reverse = false) => {
        if (!(value instanceof Dict) || (by !== 'key' && by !== 'value'))
          throw misuse('dictsort sorts a dict by key or value, not', value);
        return sorted(pairsOf(value), sortKey(by === 'key' ? 0n : 1n, caseSensitive), reverse);
      },
    ),
    items: lazy('value', function* (value) {
      if (value instanceof Dict) yield* pairsOf(value);
      else if (!(value instanceof Undefined)) throw misuse('can only get item pairs from a mapping, not', value);
    }),
    unique: lazy('value case_sensitive attribute', function* (value, caseSensitive = false, path = null) {
      const seen = new Set();
      const key = sortKey(path, caseSensitive);
      for (const item of iterate(value)) if (seen.size < seen.add(hashOf(key(item))).size) yield item;
    }),
    batch: lazy('value linecount fill_with', function* (value, size, filler = null) {
      const items = listOf(value);
      const count = expectIndex(size);
      if (count < 1) throw unsupported('a batch of less than one item');
      for (let at = 0; at < items.length; at += count) {
        const row = items.slice(at, at + count);
        yield filler === null ? row : [...row, ...Array<Value>(count - row.length).fill(filler)];
      }
    }),
    attr: withParameters('obj name', (value, name) => {
      const found = ownAttribute(value, expectText(name));
      return found === undefined ? new Undefined(`there is no attribute '${name}'`) : found;
    }),
    map,
    select: selecting(true, false),
    reject: selecting(false, false),
    selectattr: selecting(true, true),
    rejectattr: selecting(false, true),
  }),
);

export function filterNamed(name: string): Callable {
  const filter = filters.get(name);
  if (!filter) throw unsupported(`the filter ${name}`);
  return filter;
}
