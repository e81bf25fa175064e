import { CharacterRun } from './character-run.js';
import { type CharacterSet, complement, contains, literal, oneOf, setOf, spellings, without } from './character-set.js';
import type { Rules } from './rules.js';

export const QUOTE = literal('"');
const BACKSLASH = literal('\\');
const MUST_ESCAPE: CharacterSet = [[0, 0x1f], ...setOf('"\\')];

/** The ways to write a character of the set inside a JSON string. */
export function jsonSpellings(set: CharacterSet): string[] {
  const escapable = [...'"\\\b\f\n\r\t'].filter((character) => contains(set, character.charCodeAt(0)));
  const letters = escapable.map((character) => literal(JSON.stringify(character).charAt(2)));
  return [...spellings(without(set, MUST_ESCAPE)), ...(letters.length > 0 ? [`${BACKSLASH} ${oneOf(letters)}`] : [])];
}

const HEX = '[0-9a-fA-F]';
/** What may follow a backslash. Surrogates come only in pairs, so that each escape is one whole character. */
const ESCAPE = [
  String.raw`["\\/bfnrt]`,
  `"u" [0-9a-cefA-CEF] ${HEX} ${HEX} ${HEX}`,
  `"u" [dD] [0-7] ${HEX} ${HEX}`,
  `"u" [dD] [89abAB] ${HEX} ${HEX} ${BACKSLASH} "u" [dD] [c-fC-F] ${HEX} ${HEX}`,
].join(' | ');

/** Any characters, and the closing quote. */
function stringRest(rules: Rules): CharacterRun {
  return new CharacterRun(rules, [...spellings(complement(MUST_ESCAPE)), `${BACKSLASH} ${rules.name(ESCAPE)}`], QUOTE);
}

/** EBNF for a JSON string with this many characters. `most` may be infinite. */
export function stringOfLength(rules: Rules, least: number, most: number): string {
  return `${QUOTE} ${stringRest(rules).between(least, most)}`;
}

/** EBNF for a JSON string that is none of `names`. */
export function stringOtherThan(rules: Rules, names: string[]): string {
  const anyRest = stringRest(rules).between(0, Infinity);
  const restOtherThan = (rests: string[][]): string => {
    const firsts = [...new Set(rests.flatMap(([first]) => first ?? []))];
    const alike = firsts.map((first) => {
      const further = rests.filter((rest) => rest[0] === first).map((rest) => rest.slice(1));
      return `${literal(JSON.stringify(first).slice(1, -1))} ${restOtherThan(further)}`;
    });
    const unlike = jsonSpellings(complement(setOf(firsts.join('')))).map((spelling) => `${spelling} ${anyRest}`);
    return oneOf([
      ...alike,
      rules.name(unlike.join(' | ')),
      ...(rests.some((rest) => rest.length === 0) ? [] : [QUOTE]),
    ]);
  };
  return `${QUOTE} ${restOtherThan(names.map((name) => [...name]))}`;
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
