// Python's binary operators.
import { percentFormat } from './formatting.js';
import { escapeHtml } from './printing.js';
import { Collection, Markup, misuse, numberOf, textOf, unsupported, type Value } from './values.js';

export type Operator = '+' | '-' | '*' | '/' | '//' | '%' | '**';

/** Bounds what a request's own numbers can make a template compute. */
const most = { repeated: 2 ** 24, exponent: 4096n };

const isTuple = (value: Value): value is Collection => value instanceof Collection && value.type === 'tuple';

export function calculate(operator: Operator, a: Value, b: Value): Value {
  const x = numberOf(a);
  const y = numberOf(b);
  let result: Value | undefined;
  if (x !== undefined && y !== undefined) {
    const divides = operator === '/' || operator === '//' || operator === '%';
    if (divides ? !y : operator === '**' && !x && y < 0) throw new Error('division by zero');
    const whole = typeof x === 'bigint' && typeof y === 'bigint' && operator !== '/' && !(operator === '**' && y < 0);
    result = whole ? onIntegers(operator, x, y) : onFloats(operator, Number(x), Number(y));
  } else if (operator === '+') result = joined(a, b);
  else if (operator === '*')
    result = typeof x === 'bigint' ? repeated(b, x) : typeof y === 'bigint' ? repeated(a, y) : undefined;
  else if (operator === '%' && a instanceof Markup) throw unsupported('% on safe text');
  else if (operator === '%' && typeof a === 'string') result = percentFormat(a, b);
  if (result === undefined) throw misuse(`cannot use ${operator} on`, a, b);
  return result;
}

function onIntegers(operator: Exclude<Operator, '/'>, x: bigint, y: bigint): bigint {
  if (operator === '+') return x + y;
  if (operator === '-') return x - y;
  if (operator === '*') return x * y;
  if (operator === '**' && y > most.exponent) throw unsupported(`an exponent above ${most.exponent}`);
  if (operator === '**') return x ** y;
  const remainder = ((x % y) + y) % y;
  return operator === '%' ? remainder : (x - remainder) / y;
}

function onFloats(operator: Operator, x: number, y: number): number {
  if (operator === '+') return x + y;
  if (operator === '-') return x - y;
  if (operator === '*') return x * y;
  if (operator === '/') return x / y;
  // JavaScript's power can differ from C's in the last digit, unless it is exact.
  if (operator === '**' && !(Number.isInteger(x) && Number.isInteger(y) && y >= 0 && Number.isSafeInteger(x ** y))) {
    throw unsupported('a power that is no whole number');
  }
  if (operator === '**') return x ** y;
  // The remainder has the divisor's sign.
  const wraps = x % y !== 0 && x % y < 0 !== y < 0;
  if (operator === '%') return wraps ? (x % y) + y : x % y || 0 * Math.sign(y);
  return Math.round((x - (x % y)) / y) - Number(wraps) || 0 * (x / y);
}

function joined(a: Value, b: Value): Value | undefined {
  if (typeof a === 'string' && typeof b === 'string') return a + b;
  if (textOf(a) !== undefined && textOf(b) !== undefined) return new Markup(escapeHtml(a) + escapeHtml(b));
  if (Array.isArray(a) && Array.isArray(b)) return [...a, ...b];
  return isTuple(a) && isTuple(b) ? new Collection('tuple', [...a.items, ...b.items]) : undefined;
}

function repeated(value: Value, times: bigint): Value | undefined {
  if (value instanceof Markup) return new Markup(repeated(value.text, times) as string);
  if (isTuple(value)) return new Collection('tuple', repeated(value.items, times) as Value[]);
  if (typeof value !== 'string' && !Array.isArray(value)) return undefined;
  if (times !== BigInt.asIntN(64, times)) throw new Error('cannot repeat so many times');
  const count = value.length === 0 ? 0 : Math.max(Number(times), 0);
  if (count * value.length > most.repeated) throw unsupported(`repeating to a length above ${most.repeated}`);
  return typeof value === 'string' ? value.repeat(count) : Array<Value[]>(count).fill(value).flat();
}
