// Python's values, as far as a template can reach them. An int is a bigint and a float a number. None can be changed.
export type Value =
  | null
  | boolean
  | bigint
  | number
  | string
  | Value[]
  | Callable
  | Markup
  | Collection
  | Dict
  | Lazy
  | Attributes
  | Undefined;

export type Keywords = Map<string, Value>;
export type Callable = (args: Value[], keywords: Keywords) => Value;

/** A string that `safe` has marked. Plain text that is added to it gets HTML's escapes. */
export class Markup {
  constructor(readonly text: string) {}
}

export class Collection {
  constructor(
    readonly type: 'tuple' | 'range' | 'dict_keys' | 'dict_values' | 'dict_items',
    readonly items: Value[],
  ) {}

  get indexable(): boolean {
    return this.type === 'tuple' || this.type === 'range';
  }
}

export const tuple = (...items: Value[]) => new Collection('tuple', items);

/** A generator: it is always true, has no length, and gives its items once. */
export class Lazy {
  constructor(readonly source: Iterator<Value>) {}
}

/** A namespace, whose fields are a Map, or a loop's `loop`. */
export class Attributes {
  constructor(
    readonly type: 'Namespace' | 'LoopContext',
    readonly fields: Map<string, Value> | { get(name: string): Value | undefined },
    readonly call?: Callable,
  ) {}
}

/** It prints as nothing and is empty, and any other use is an error. */
export class Undefined {
  constructor(readonly reason: string) {}
}

export class Dict {
  private readonly pairs = new Map<unknown, [Value, Value]>();

  constructor(pairs: Iterable<[Value, Value]> = []) {
    for (const pair of pairs) {
      const hash = hashOf(pair[0]);
      const first = this.pairs.get(hash);
      this.pairs.set(hash, first ? [first[0], pair[1]] : pair);
    }
  }

  get size(): number {
    return this.pairs.size;
  }

  get(key: Value): Value | undefined {
    return this.pairs.get(hashOf(key))?.[1];
  }

  entries(): [Value, Value][] {
    return [...this.pairs.values()];
  }
}

export function isHashable(value: Value): boolean {
  if (value instanceof Collection) return value.indexable && value.items.every(isHashable);
  return !Array.isArray(value) && !(value instanceof Dict);
}

/** Equal values give the same key of a Map. */
export function hashOf(value: Value): unknown {
  if (typeof value === 'string') return value;
  if (!isHashable(value)) throw new Error(`a ${typeName(value)} cannot be a key`);
  if (value instanceof Collection) {
    return `\0${value.type}${JSON.stringify(value.items.map(hashOf).map((hash) => [typeof hash, String(hash)]))}`;
  }
  if (value instanceof Undefined) return undefined;
  const number = numberOf(value);
  return textOf(value) ?? (Number.isInteger(number) ? BigInt(number as number) : (number ?? value));
}

export function typeName(value: Value): string {
  if (value === null) return 'NoneType';
  if (Array.isArray(value)) return 'list';
  if (value instanceof Collection || value instanceof Attributes) return value.type;
  if (value instanceof Dict) return 'dict';
  if (value instanceof Lazy) return 'generator';
  if (typeof value === 'object') return value.constructor.name;
  return { boolean: 'bool', bigint: 'int', number: 'float', string: 'str' }[typeof value as string] ?? 'function';
}

/** The error for a use that Python refuses too. An undefined value tells where it came from instead. */
export function misuse(problem: string, ...values: (Value | undefined)[]): Error {
  const absent = values.find((value) => value instanceof Undefined);
  const types = values.map((value) => (value === undefined ? 'a missing argument' : typeName(value))).join(' and ');
  return new Error(absent ? absent.reason : `${problem} ${types}`);
}

/** The error for what jinja2 can do and this engine cannot. */
export const unsupported = (construct: string) => new Error(`${construct} is not supported`);

export function textOf(value: Value | undefined): string | undefined {
  return typeof value === 'string' ? value : value instanceof Markup ? value.text : undefined;
}

export function numberOf(value: Value | undefined): bigint | number | undefined {
  if (typeof value === 'boolean') return BigInt(value);
  return typeof value === 'bigint' || typeof value === 'number' ? value : undefined;
}

export function expectText(value: Value | undefined): string {
  const text = textOf(value);
  if (text === undefined) throw misuse('expected a str, not', value);
  return text;
}

export function expectIndex(value: Value | undefined): number {
  const number = numberOf(value);
  if (typeof number !== 'bigint') throw misuse('expected an int, not', value);
  return Number(number);
}

/** A text as something whose indexes count code points. */
export const codePoints = (text: string): string | string[] => (/[\ud800-\udfff]/.test(text) ? [...text] : text);

export function lengthOf(value: Value): number | undefined {
  const text = textOf(value);
  if (text !== undefined) return codePoints(text).length;
  if (value instanceof Dict) return value.size;
  if (value instanceof Undefined) return 0;
  if (value instanceof Attributes && value.type === 'LoopContext') return Number(value.fields.get('length'));
  return Array.isArray(value) ? value.length : value instanceof Collection ? value.items.length : undefined;
}

export function isTrue(value: Value): boolean {
  if (typeof value === 'number') return value !== 0;
  return typeof value === 'object' && value !== null ? lengthOf(value) !== 0 : Boolean(value);
}

export const isIterable = (value: Value) => value instanceof Lazy || lengthOf(value) !== undefined;

export function iterate(value: Value | undefined): Iterable<Value> {
  if (Array.isArray(value)) return value;
  if (value instanceof Collection) return value.items;
  if (value instanceof Dict) return value.entries().map(([key]) => key);
  // Without `return`, a loop that ends early leaves the rest to the next one.
  if (value instanceof Lazy) return { [Symbol.iterator]: () => ({ next: () => value.source.next() }) };
  if (value instanceof Undefined) return [];
  const text = textOf(value);
  if (text === undefined) throw misuse('cannot iterate over', value);
  return text;
}

/** A function with Python's way of passing arguments. One that is left out is `undefined`. */
export function withParameters(names: string, body: (...args: Value[]) => Value): Callable {
  const parameters = names.split(' ').filter(Boolean);
  return (args, keywords) => {
    if (args.length > parameters.length) throw new Error(`too many arguments for (${parameters.join(', ')})`);
    const bound = [...args];
    for (const [name, value] of keywords) {
      if (parameters.indexOf(name) < args.length) throw new Error(`unexpected keyword argument '${name}'`);
      bound[parameters.indexOf(name)] = value;
    }
    return body(...bound);
  };
}
