// The methods of Python's str.
import { braceFormat, pad } from './formatting.js';
import { escapeHtml } from './printing.js';
import { pythonStrip, type StripMethod, WHITE_SPACE } from './python-strip.js';
import {
  type Callable,
  Collection,
  expectIndex,
  expectText,
  isTrue,
  iterate,
  Markup,
  tuple,
  unsupported,
  type Value,
  withParameters,
} from './values.js';

type Method = [parameters: string, body: (text: string, ...args: Value[]) => Value];

const words = new RegExp(`[^${WHITE_SPACE}]+`, 'g');
const blank = new RegExp(`^[${WHITE_SPACE}]+$`);
const LINE_BREAKS = '\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029';
const lines = new RegExp(`([^${LINE_BREAKS}]*)(\r\n|[${LINE_BREAKS}]|$)`, 'g');

/** Title case is upper case, but for ligatures, digraphs and Georgian. */
function titled(word: string): string {
  const [first = ''] = word;
  const rest = word.toLowerCase().slice(first.toLowerCase().length);
  if (/[\u0149\u01c4-\u01cc\u01f0-\u01f3\u0390\u03b0\u10d0-\u10ff\u1f50-\u1ffc]/.test(first))
    throw unsupported(`the title case of ${first}`);
  const [capital = '', ...more] = first.toUpperCase();
  return capital + more.join('').toLowerCase() + rest;
}

export function splitLines(text: string, keepEnds = false): string[] {
  return [...text.matchAll(lines)].flatMap(([line, content = '']) => (line ? [keepEnds ? line : content] : []));
}

function split(text: string, separator: Value = null, most: Value = -1n): string[] {
  const limit = expectIndex(most) < 0 ? Infinity : expectIndex(most);
  if (separator === null) {
    const found = [...text.matchAll(words)];
    const rest = found[limit];
    return [...found.slice(0, limit).map(([word]) => word), ...(rest ? [text.slice(rest.index)] : [])];
  }
  const between = expectText(separator);
  if (!between) throw new Error('empty separator');
  const parts = text.split(between);
  return parts.length > limit ? [...parts.slice(0, limit), parts.slice(limit).join(between)] : parts;
}

export const reversed = (text: string) => [...text].reverse().join('');

/** The part of a text between two indexes, and where it starts. Undefined if the start lies beyond the end. */
function window(text: string, start: Value = null, end: Value = null): [string, number] | undefined {
  if (start === null && end === null) return [text, 0];
  const points = [...text];
  const [from, to] = [start ?? 0n, end ?? BigInt(points.length)]
    .map(expectIndex)
    .map((at) => (at < 0 ? Math.max(at + points.length, 0) : at)) as [number, number];
  return from > Math.min(to, points.length) ? undefined : [points.slice(from, to).join(''), from];
}

const search = (way: 'indexOf' | 'lastIndexOf', required: boolean): Method => [
  'sub start end',
  (text, wanted, start, end) => {
    const sub = expectText(wanted);
    const part = window(text, start, end);
    const at = part ? part[0][way](sub) : -1;
    if (at < 0 && required) throw new Error('substring not found');
    return BigInt(part && at >= 0 ? part[1] + [...part[0].slice(0, at)].length : -1);
  },
];

const affix = (way: 'startsWith' | 'endsWith'): Method => [
  'affix start end',
  (text, given, start, end) => {
    const affixes = given instanceof Collection && given.type === 'tuple' ? given.items : [given];
    return affixes.some((each) => {
      const wanted = expectText(each);
      return window(text, start, end)?.[0][way](wanted);
    });
  },
];

const strip = (method: StripMethod): Method => [
  'chars',
  (text, characters = null) => pythonStrip(text, method, characters === null ? undefined : expectText(characters)),
];

const justify = (align: string): Method => [
  'width fillchar',
  (text, width, fill = ' ') => pad(text, expectIndex(width), align, expectText(fill)),
];

const partition = (way: 'indexOf' | 'lastIndexOf'): Method => [
  'sep',
  (text, given) => {
    const separator = expectText(given);
    if (!separator) throw new Error('empty separator');
    const at = text[way](separator);
    if (at < 0) return way === 'indexOf' ? tuple(text, '', '') : tuple('', '', text);
    return tuple(text.slice(0, at), separator, text.slice(at + separator.length));
  },
];

const matches = (pattern: RegExp): Method => ['', (text) => pattern.test(text)];

/** The pieces between the places where `old` is. An empty one is before and after each character. */
const around = (text: string, old: string) => (old ? text.split(old) : ['', ...text, '']);

const methods = new Map<string, Method>(
  Object.entries({
    upper: ['', (text) => text.toUpperCase()],
    lower: ['', (text) => text.toLowerCase()],
    capitalize: ['', titled],
    title: ['', (text) => text.replace(/\p{Cased}+/gu, titled)],
    strip: strip('strip'),
    lstrip: strip('lstrip'),
    rstrip: strip('rstrip'),
    split: ['sep maxsplit', split],
    rsplit: [
      'sep maxsplit',
      (text, separator = null, most) =>
        split(reversed(text), separator === null ? null : reversed(expectText(separator)), most)
          .map(reversed)
          .reverse(),
    ],
    splitlines: ['keepends', (text, keepEnds = false) => splitLines(text, isTrue(keepEnds))],
    partition: partition('indexOf'),
    rpartition: partition('lastIndexOf'),
    startswith: affix('startsWith'),
    endswith: affix('endsWith'),
    removeprefix: [
      'prefix',
      (text, prefix) => (text.startsWith(expectText(prefix)) ? text.slice(expectText(prefix).length) : text),
    ],
    removesuffix: [
      'suffix',
      (text, suffix) =>
        text.endsWith(expectText(suffix)) ? text.slice(0, text.length - expectText(suffix).length) : text,
    ],
    find: search('indexOf', false),
    rfind: search('lastIndexOf', false),
    index: search('indexOf', true),
    rindex: search('lastIndexOf', true),
    count: [
      'sub start end',
      (text, wanted, start, end) => {
        const sub = expectText(wanted);
        const part = window(text, start, end);
        return BigInt(part ? around(part[0], sub).length - 1 : 0);
      },
    ],
    replace: [
      'old new count',
      (text, old, replacement, count = -1n) => {
        const pieces = around(text, expectText(old));
        const most = expectIndex(count);
        const added = expectText(replacement);
        return pieces.reduce((whole, piece, at) => whole + (most < 0 || at <= most ? added : expectText(old)) + piece);
      },
    ],
    join: ['iterable', (text, items) => [...iterate(items)].map(expectText).join(text)],
    ljust: justify('<'),
    rjust: justify('>'),
    center: [
      'width fillchar',
      (text, width, fill = ' ') => {
        const total = expectIndex(width);
        const filler = expectText(fill);
        // An odd character goes to the left if the width is odd.
        const lead = total % 2 === 1 && total > [...text].length && [...text].length % 2 === 0 ? filler : '';
        return pad(lead + text, total, '^', filler);
      },
    ],
    zfill: ['width', (text, width) => pad(text, expectIndex(width), /^[+-]/.test(text) ? '=' : '>', '0')],
    isdigit: matches(/^[\p{Nd}²³¹⁰⁴-⁹₀-₉①-⑨]+$/u),
    isdecimal: matches(/^\p{Nd}+$/u),
    isalpha: matches(/^\p{L}+$/u),
    isalnum: matches(/^[\p{L}\p{N}]+$/u),
    isspace: matches(blank),
    isascii: matches(/^\p{ASCII}*$/u),
    islower: matches(/^(?=.*\p{Lowercase})[^\p{Uppercase}\p{Lt}]*$/su),
    isupper: matches(/^(?=.*\p{Uppercase})[^\p{Lowercase}\p{Lt}]*$/su),
  } satisfies Record<string, Method>),
);

const MISSING =
  'casefold encode expandtabs format_map isidentifier isnumeric isprintable istitle maketrans swapcase translate';

export function stringMethod(owner: string | Markup, name: string): Callable | undefined {
  const refuse = () => {
    throw unsupported(`the method ${name} of ${owner instanceof Markup ? 'safe text' : 'a str'}`);
  };
  if (name === 'format')
    return typeof owner === 'string' ? (args, keywords) => braceFormat(owner, args, keywords) : refuse;
  const method = methods.get(name);
  if (!method) return MISSING.split(' ').includes(name) ? refuse : undefined;
  const [parameters, body] = method;
  if (typeof owner === 'string') return withParameters(parameters, (...args) => body(owner, ...args));
  if (/join|just|center|partition/.test(name)) return refuse;
  const mark = (result: Value): Value =>
    typeof result === 'string' ? new Markup(result) : Array.isArray(result) ? result.map(mark) : result;
  return withParameters(parameters, (...args) =>
    mark(body(owner.text, ...(name === 'replace' ? args.with(1, escapeHtml(args[1] as Value)) : args))),
  );
}
