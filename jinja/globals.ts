// The functions that transformers gives every template.
import { TemplateError } from './execute.js';
import { str } from './printing.js';
import {
  Attributes,
  type Callable,
  Collection,
  Dict,
  expectIndex,
  expectText,
  iterate,
  type Keywords,
  misuse,
  Undefined,
  unsupported,
  type Value,
  withParameters,
} from './values.js';

/** The sandbox's own limit. */
const longestRange = 100_000;

function range(...bounds: Value[]): Value {
  const [start = 0, stop = 0, step = 1] = (bounds.length === 1 ? [0n, ...bounds] : bounds).map(expectIndex);
  const length = Math.max(Math.ceil((stop - start) / step), 0);
  if (step === 0 || length > longestRange)
    throw new Error(`a range needs a step, and has ${longestRange} items at most`);
  return new Collection(
    'range',
    Array.from({ length }, (_, at) => BigInt(start + at * step)),
  );
}

function dict([source = []]: Value[], keywords: Keywords): Dict {
  if (source instanceof Undefined) throw misuse('', source);
  const pairs = source instanceof Dict ? source.entries() : [...iterate(source)].map((pair) => [...iterate(pair)]);
  if (pairs.some((pair) => pair.length !== 2)) throw new Error('a dict is made of pairs');
  return new Dict([...(pairs as [Value, Value][]), ...keywords]);
}

/** In the C locale, and the gateway's time zone. */
function strftime(format: string, now: Date): string {
  const named = (options: Intl.DateTimeFormatOptions) => now.toLocaleString('en-US', options);
  const year = now.getFullYear();
  const hours = now.getHours();
  const dayOfYear = (Date.UTC(year, now.getMonth(), now.getDate()) - Date.UTC(year, 0, 0)) / 86_400_000;
  const numbers: Record<string, number> = {
    ...{ Y: year, y: year % 100, m: now.getMonth() + 1, d: now.getDate(), e: now.getDate(), j: dayOfYear },
    ...{ H: hours, I: hours % 12 || 12, M: now.getMinutes(), S: now.getSeconds() },
  };
  const texts: Record<string, () => string> = {
    B: () => named({ month: 'long' }),
    b: () => named({ month: 'short' }),
    A: () => named({ weekday: 'long' }),
    a: () => named({ weekday: 'short' }),
    p: () => (hours < 12 ? 'AM' : 'PM'),
    F: () => strftime('%Y-%m-%d', now),
    T: () => strftime('%H:%M:%S', now),
    '%': () => '%',
  };
  return format.replace(/%(-?)(.)/gs, (directive, unpadded: string, letter: string) => {
    const number = numbers[letter]
      ?.toString()
      .padStart(unpadded ? 0 : letter === 'j' ? 3 : 2, letter === 'e' ? ' ' : '0');
    const text = number ?? texts[letter]?.();
    if (text === undefined) throw unsupported(`${directive} in strftime_now`);
    return text;
  });
}

const missing = (name: string): [string, Callable] => [
  name,
  () => {
    throw unsupported(`the function ${name}`);
  },
];

export const globals: Record<string, Callable> = {
  range: withParameters('start stop step', range),
  dict,
  namespace(args, keywords) {
    const fields = dict(args, keywords)
      .entries()
      .map(([name, value]): [string, Value] => [expectText(name), value]);
    return new Attributes('Namespace', new Map(fields));
  },
  raise_exception: withParameters('message', (message) => {
    throw new TemplateError(str(message));
  }),
  strftime_now: withParameters('format', (format) => strftime(expectText(format), new Date())),
  ...Object.fromEntries(['cycler', 'joiner', 'lipsum'].map(missing)),
};
