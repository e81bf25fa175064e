/** Inclusive ranges of code points. */
export type CharacterSet = [first: number, last: number][];

const LAST = 0x10ffff;
const SURROGATES: CharacterSet = [[0xd800, 0xdfff]];
/** The last code point that UTF-8 spells with one, two and three bytes. */
const LENGTH_LIMITS = [0x7f, 0x7ff, 0xffff];

/** The set of the characters in `text`. */
export function setOf(text: string): CharacterSet {
  return [...text].map((character) => character.codePointAt(0) as number).map((point) => [point, point]);
}

/** Every character that is not in `set`, as sorted ranges that do not touch. */
export function complement(set: CharacterSet): CharacterSet {
  const gaps: CharacterSet = [];
  let next = 0;
  for (const [first, last] of [...set, ...SURROGATES].sort((a, b) => a[0] - b[0])) {
    if (first > next) gaps.push([next, first - 1]);
    next = Math.max(next, last + 1);
  }
  return next > LAST ? gaps : [...gaps, [next, LAST]];
}

export function without(set: CharacterSet, excluded: CharacterSet): CharacterSet {
  return complement([...complement(set), ...excluded]);
}

export function contains(set: CharacterSet, point: number): boolean {
  return set.some(([first, last]) => first <= point && point <= last);
}

/** Whether the set has the commonest letters, and so a good part of any vocabulary. */
export function isWide(set: CharacterSet): boolean {
  return setOf('est').every(([point]) => contains(set, point));
}

/** EBNF for exactly this text. */
export function literal(text: string): string {
  return JSON.stringify(text);
}

/**
 * EBNF alternatives that together match one character of the set, in valid UTF-8. They are written over bytes,
 * because XGrammar 0.1.27 reads a class as a set of bytes, and lets a negated one match any character beyond ASCII.
 */
export function spellings(set: CharacterSet): string[] {
  const ascii = without(set, [[0x80, LAST]]);
  const wide = without(set, [[0, 0x7f]]).flatMap(([first, last]) => byteSequences(first, last));
  // Alternatives that share no first byte are the fastest to match.
  const tails = new Map<string, string[]>();
  for (const [lead = '', ...tail] of wide) tails.set(lead, [...(tails.get(lead) ?? []), tail.join(' ')]);
  const grouped = [...tails].map(([lead, each]) => `${lead} ${oneOf(each)}`);
  return ascii.length > 0 ? [byteClass(ascii), ...grouped] : grouped;
}

function byteSequences(first: number, last: number): string[][] {
  const splitAfter = (point: number) => [...byteSequences(first, point), ...byteSequences(point + 1, last)];
  const limit = LENGTH_LIMITS.find((point) => first <= point && point < last);
  if (limit) return splitAfter(limit);
  // Once two ends differ in a byte, every later byte must run through all of its 64 values.
  for (const tail of [0x3f, 0xfff, 0x3ffff]) {
    if ((first | tail) === (last | tail)) break;
    if ((first & tail) !== 0) return splitAfter(first | tail);
    if ((last & tail) !== tail) return splitAfter((last & ~tail) - 1);
  }
  const low = Buffer.from(String.fromCodePoint(first));
  const high = Buffer.from(String.fromCodePoint(last));
  return [[...low].map((byte, index) => byteClass([[byte, high[index] as number]]))];
}

function byteClass(ranges: CharacterSet): string {
  const escaped = (byte: number) => `\\u${byte.toString(16).padStart(4, '0')}`;
  const body = ranges.map(([first, last]) => `${escaped(first)}-${escaped(last)}`).join('');
  // XGrammar turns a class with one member into that code point's UTF-8, unless the member is given twice.
  return ranges.length === 1 && ranges[0]?.[0] === ranges[0]?.[1] ? `[${body}${body}]` : `[${body}]`;
}

/** EBNF for any one of the alternatives. */
export function oneOf(alternatives: string[]): string {
  return alternatives.length === 1 && !alternatives[0]?.includes(' ')
    ? `${alternatives[0]}`
    : `(${alternatives.join(' | ')})`;
}

/** EBNF for a rule's name or a group, repeated. `most` may be infinite. */
export function repeated(item: string, least: number, most: number): string {
  if (most === 0) return '""';
  // XGrammar counts in 32 bits, and no output is this long.
  if (most > 2 ** 30) return least === 0 ? `${item}*` : `${item}{${least},}`;
  return `${item}{${least},${most}}`;
}
