import {
  type CharacterSet,
  complement,
  contains,
  literal,
  oneOf,
  repeated,
  setOf,
  spellings,
  without,
} from './character-set.js';
import type { Rules } from './rules.js';

export const QUOTE = literal('"');
const MUST_ESCAPE: CharacterSet = [[0, 0x1f], ...setOf('"\\')];

/** The ways to write a character of the set inside a JSON string. */
export function jsonSpellings(set: CharacterSet): string[] {
  const escapable = [...'"\\\b\f\n\r\t'].filter((character) => contains(set, character.charCodeAt(0)));
  const escapes = escapable.map((character) => literal(JSON.stringify(character).slice(1, -1)));
  return [...spellings(without(set, MUST_ESCAPE)), ...escapes];
}

/** Surrogates are escaped only in pairs, so that each alternative is one whole character. */
const HEX = '[0-9a-fA-F]';
const ANY_CHARACTER = [
  ...spellings(complement(MUST_ESCAPE)),
  String.raw`"\\" ["\\/bfnrt]`,
  String.raw`"\\u" [0-9a-cefA-CEF] ${HEX} ${HEX} ${HEX}`,
  String.raw`"\\u" [dD] [0-7] ${HEX} ${HEX}`,
  String.raw`"\\u" [dD] [89abAB] ${HEX} ${HEX} "\\u" [dD] [c-fC-F] ${HEX} ${HEX}`,
];

/**
 * XGrammar passes over the vocabulary once for every position at which a grammar counts a character. So all strings
 * of a schema share rules that count up to a block, and longer ones count blocks.
 */
const BLOCK = 32;

/** EBNF for JSON strings. */
export class JsonStrings {
  constructor(private readonly rules: Rules) {}

  /** A string with this many characters. `most` may be infinite. */
  ofLength(least: number, most: number): string {
    const start = least > 0 ? `${this.blocks(Math.floor(least / BLOCK))} ${this.exactly(least % BLOCK)} ` : '';
    return `${QUOTE} ${start}${this.rest(most - least)}`;
  }

  /** A string that is none of `names`. */
  otherThan(names: string[]): string {
    return `${QUOTE} ${this.restOtherThan(names.map((name) => [...name]))}`;
  }

  /** At most `most` characters, and the closing quote. */
  private rest(most: number): string {
    if (most === 0) return QUOTE;
    if (most < BLOCK || most === Infinity) {
      return this.rules.define(`rest ${most}`, () => `${QUOTE} | ${characterThen(this.rest(most - 1))}`);
    }
    const blocks = Math.floor(most / BLOCK);
    const shorter = `${repeated(this.exactly(BLOCK), 0, blocks - 1)} ${this.rest(BLOCK - 1)}`;
    return oneOf([shorter, `${this.blocks(blocks)} ${this.rest(most % BLOCK)}`]);
  }

  private exactly(count: number): string {
    return count === 0 ? '""' : this.rules.define(`exactly ${count}`, () => characterThen(this.exactly(count - 1)));
  }

  private blocks(count: number): string {
    return count === 0 ? '""' : repeated(this.exactly(BLOCK), count, count);
  }

  private restOtherThan(names: string[][]): string {
    if (names.length === 0) return this.rest(Infinity);
    const firsts = [...new Set(names.flatMap(([first]) => first ?? []))];
    const alike = firsts.map((first) => {
      const rests = names.filter((name) => name[0] === first).map((name) => name.slice(1));
      return `${literal(JSON.stringify(first).slice(1, -1))} ${this.restOtherThan(rests)}`;
    });
    const unlike = jsonSpellings(complement(setOf(firsts.join('')))).map((each) => `${each} ${this.rest(Infinity)}`);
    return oneOf([...alike, ...unlike, ...(names.some((name) => name.length === 0) ? [] : [QUOTE])]);
  }
}

function characterThen(next: string): string {
  return ANY_CHARACTER.map((character) => `${character} ${next}`).join(' | ');
}

const LEAP_YEAR = String.raw`\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00`;
const DATE = String.raw`(\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|(${LEAP_YEAR})-02-29)`;
const HOUR_AND_MINUTE = String.raw`([01]\d|2[0-3]):[0-5]\d`;
const TIME = String.raw`${HOUR_AND_MINUTE}:[0-5]\d(\.\d{1,9})?(Z|[+-]${HOUR_AND_MINUTE})`;
const CLOCK_SPAN = String.raw`T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)`;
const LABEL = '[a-zA-Z0-9]{1,20}(-[a-zA-Z0-9]{1,20}){0,2}';
const OCTET = String.raw`(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)`;
const GROUP = `${HEX}{1,4}`;

/** The usual forms of JSON Schema's formats, as regular expressions. Those that map to undefined are refused. */
export const FORMATS = new Map<string, string | undefined>([
  ['date', DATE],
  ['time', TIME],
  ['date-time', `${DATE}T${TIME}`],
  ['duration', String.raw`P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)(${CLOCK_SPAN})?|${CLOCK_SPAN}|\d+W)`],
  ['email', String.raw`[\w+-]+(\.[\w+-]+)*@(${LABEL}\.){1,3}[a-zA-Z]{2,12}`],
  ['hostname', String.raw`${LABEL}(\.${LABEL}){0,3}`],
  ['ipv4', String.raw`${OCTET}(\.${OCTET}){3}`],
  ['ipv6', `${GROUP}(:${GROUP}){7}|(${GROUP}(:${GROUP}){0,3})?::(${GROUP}(:${GROUP}){0,2})?`],
  [
    'uri',
    String.raw`[a-z]{2,10}://${LABEL}(\.${LABEL}){0,3}(:\d{1,4})?([/?]([\w.~!$&'()*+,;=:@/?-]|%${HEX}{2}){0,100})?`,
  ],
  ['uuid', `${HEX}{8}(-${HEX}{4}){3}-${HEX}{12}`],
  ...'idn-email idn-hostname iri iri-reference uri-reference uri-template json-pointer relative-json-pointer regex'
    .split(' ')
    .map((name): [string, undefined] => [name, undefined]),
]);
