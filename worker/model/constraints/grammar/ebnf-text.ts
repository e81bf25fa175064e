// Reads EBNF text, and rewrites it in two ways that keep its meaning and avoid faults of XGrammar 0.1.27.
import { type CharacterSet, complement, contains, isWide, oneOf, spellings } from './character-set.js';

const STRING = String.raw`"(?:\\.|[^"\\])*"`;
const CLASS = String.raw`\[(?:\\.|[^\]\\])*\]`;
const MEMBER = String.raw`\\x[\da-fA-F]{2}|\\u[\da-fA-F]{4}|\\U[\da-fA-F]{8}|\\.|.`;
const RANGE = new RegExp(`(${MEMBER})(?:-(${MEMBER}))?`, 'gsu');
const BYTES = [...Array(256).keys()];
const CONTROLS: Record<string, number> = { 0: 0, a: 7, b: 8, t: 9, n: 10, v: 11, f: 12, r: 13, e: 27 };

function codePoint(member: string): number {
  if (/^\\[xuU]./.test(member)) return Number.parseInt(member.slice(2), 16);
  if (!member.startsWith('\\')) return member.codePointAt(0) as number;
  return CONTROLS[member.slice(1)] ?? (member.codePointAt(1) as number);
}

function readClass(text: string): { negated: boolean; set: CharacterSet } {
  const negated = text.startsWith('[^');
  const ranges = text.slice(negated ? 2 : 1, -1).matchAll(RANGE);
  return { negated, set: [...ranges].map(([, first = '', last = first]) => [codePoint(first), codePoint(last)]) };
}

/** Spells out the character classes that name characters beyond ASCII, which XGrammar would read as bytes. */
export function respellClasses(ebnf: string): string {
  return ebnf.replace(new RegExp(`${STRING}|#.*|${CLASS}`, 'gu'), (token) => {
    if (!token.startsWith('[')) return token;
    const { negated, set } = readClass(token);
    return set.every(([, last]) => last < 0x80) ? token : oneOf(spellings(negated ? complement(set) : set));
  });
}

/** XGrammar passes over much of the vocabulary for each class that takes letters at large. */
export function countWideClasses(printed: string): number {
  const classes = printed.match(new RegExp(`${STRING}|${CLASS}`, 'gu'))?.filter((token) => token.startsWith('[')) ?? [];
  const wide = new Set(
    [...new Set(classes)].filter((text) => {
      const { negated, set } = readClass(text);
      return isWide(negated ? complement(set) : set);
    }),
  );
  return classes.filter((text) => wide.has(text)).length;
}

/** A parenthesized sequence in the normal form that XGrammar prints, with its first element. */
const ALTERNATIVE = new RegExp(String.raw`\((${STRING}|${CLASS}\*?|[\w.-]+)(?:${STRING}|${CLASS}|[^()"[])*\)`, 'gu');

/**
 * XGrammar merges the alternatives of a rule that start alike, and does it wrongly: the choices "ac", "c", "aabd" and
 * "ccb" come to allow "accb", and `[a-c]* [a-c] "cd"` allows "cd". This takes a grammar as XGrammar prints it, and
 * starts each alternative that could be merged with an empty rule of its own.
 */
export function separateAlternatives(printed: string): string {
  let guards = 0;
  const lines = printed
    // XGrammar prints two forms that it reads back as something else.
    .replace(/\\(?:x([\da-f]{2})|.)/g, (match, byte?: string) => (byte ? `\\u00${byte}` : match))
    .replace(new RegExp(`${STRING}|${CLASS}|, -1[}]`, 'gu'), (token) => (token === ', -1}' ? ',}' : token))
    .split('\n')
    .map((line) => {
      const [, head, body] = /^(\S+ ::= \()(.*)$/s.exec(line) ?? [];
      if (body === undefined) return line;
      const alternatives = [...body.matchAll(ALTERNATIVE)].filter(({ index }) => body[index - 1] !== '=');
      const taken = new Set<number>();
      let used = 0;
      return `${head}${body.replace(ALTERNATIVE, (text, first: string, index: number) => {
        if (body[index - 1] === '=' || !couldMerge(first, taken, alternatives.length === 1)) return text;
        guards = Math.max(guards, ++used);
        return `(tokenwire_empty_${used} ${text.slice(1)}`;
      })}`;
    });
  const emptyRules = Array.from({ length: guards }, (_, index) => `tokenwire_empty_${index + 1} ::= ""`);
  return [...lines, ...emptyRules].join('\n');
}

/** Adds the bytes that can start an alternative to `taken`, unless one of them is there already. */
function couldMerge(first: string, taken: Set<number>, alone: boolean): boolean {
  if (first.endsWith('*') || first === '""') return true;
  // A rule may be inlined, and its first bytes with it.
  if (!/^["[]/.test(first)) return !alone;
  const bytes = firstBytes(first);
  if (bytes.some((byte) => taken.has(byte))) return true;
  for (const byte of bytes) taken.add(byte);
  return false;
}

function firstBytes(terminal: string): number[] {
  if (terminal.startsWith('"')) {
    const member = new RegExp(MEMBER, 'su').exec(terminal.slice(1))?.[0] ?? '';
    return [...Buffer.from(String.fromCodePoint(codePoint(member))).subarray(0, 1)];
  }
  const { negated, set } = readClass(terminal);
  return BYTES.filter((byte) => contains(set, byte) !== negated);
}
