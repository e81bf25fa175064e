// What may follow `is`.
import { calculate } from './arithmetic.js';
import { comparisons, equal } from './comparison.js';
import { isIndexable } from './lookup.js';
import { str } from './printing.js';
import { stringMethod } from './string-methods.js';
import {
  Attributes,
  type Callable,
  Dict,
  isIterable,
  Markup,
  numberOf,
  textOf,
  Undefined,
  unsupported,
  type Value,
  withParameters,
} from './values.js';

const unary = (holds: (value: Value) => boolean) => withParameters('value', holds);
const binary = (holds: (a: Value, b: Value) => boolean, name = 'other') => withParameters(`value ${name}`, holds);
const leaves = (value: Value, divisor: Value, remainder: bigint) => equal(calculate('%', value, divisor), remainder);
const cased = (method: string) => unary((value) => stringMethod(str(value), method)?.([], new Map()) === true);

const spellings = { '==': 'eq equalto', '!=': 'ne', '<': 'lt lessthan', '<=': 'le', '>': 'gt greaterthan', '>=': 'ge' };

const tests = new Map<string, Callable>([
  ...Object.entries({
    defined: unary((value) => !(value instanceof Undefined)),
    undefined: unary((value) => value instanceof Undefined),
    none: unary((value) => value === null),
    boolean: unary((value) => typeof value === 'boolean'),
    true: unary((value) => value === true),
    false: unary((value) => value === false),
    integer: unary((value) => typeof value === 'bigint'),
    float: unary((value) => typeof value === 'number'),
    number: unary((value) => numberOf(value) !== undefined),
    string: unary((value) => textOf(value) !== undefined),
    mapping: unary((value) => value instanceof Dict),
    iterable: unary(isIterable),
    sequence: unary((value) => isIndexable(value) || value instanceof Dict || value instanceof Undefined),
    callable: unary(
      (value) =>
        typeof value === 'function' ||
        value instanceof Undefined ||
        (value instanceof Attributes && Boolean(value.call)),
    ),
    escaped: unary((value) => value instanceof Markup),
    lower: cased('islower'),
    upper: cased('isupper'),
    odd: unary((value) => leaves(value, 2n, 1n)),
    even: unary((value) => leaves(value, 2n, 0n)),
    divisibleby: binary((value, divisor) => leaves(value, divisor, 0n), 'num'),
    in: binary(comparisons.in, 'seq'),
    sameas: binary((a, b) => {
      const copyable = typeof a === 'string' || typeof a === 'number' || (typeof a === 'bigint' && (a < -5 || a > 256));
      if (copyable && a === b) throw unsupported('sameas between equal texts or numbers');
      return a === b;
    }),
  }),
  ...Object.entries(spellings).flatMap(([symbol, names]) =>
    [symbol, ...names.split(' ')].map((name): [string, Callable] => [
      name,
      binary(comparisons[symbol as keyof typeof spellings]),
    ]),
  ),
]);

export function testNamed(name: string): Callable {
  const test = tests.get(name);
  if (!test) throw unsupported(`the test ${name}`);
  return test;
}
