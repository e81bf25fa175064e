import { CharacterRun } from './character-run.js';
import { type CharacterSet, complement, contains, literal, oneOf, setOf, spellings, without } from './character-set.js';
import type { Rules } from './rules.js';

export const QUOTE = literal('"');
const BACKSLASH = literal('\\');
const MUST_ESCAPE: CharacterSet = [[0, 0x1f], ...setOf('"\\')];

const hex = (digit: number) => digit.toString(16) + (digit > 9 ? digit.toString(16).toUpperCase() : '');

/** The ways to write a character of the set inside a JSON string. */
export function jsonSpellings(set: CharacterSet): string[] {
  const escapable = [...'"\\\b\f\n\r\t'].filter((character) => contains(set, character.charCodeAt(0)));
  const escapes = escapable.map((character) => literal(JSON.stringify(character).charAt(2)));
  const controls = [0, 1].flatMap((high) => {
    const digits = [...Array(16).keys()].filter((low) => contains(set, 16 * high + low));
    return digits.length > 0 ? `"${high}" [${digits.map(hex).join('')}]` : [];
  });
  if (controls.length > 0) escapes.push(`"u00" ${oneOf(controls)}`);
  return [...spellings(without(set, MUST_ESCAPE)), ...(escapes.length > 0 ? [`${BACKSLASH} ${oneOf(escapes)}`] : [])];
}

const HEX = '[0-9a-fA-F]';
/** What may follow a backslash. Surrogates come only in pairs, so that each escape is one whole character. */
const ESCAPE = [
  String.raw`["\\/bfnrt]`,
  `"u" [0-9a-cefA-CEF] ${HEX} ${HEX} ${HEX}`,
  `"u" [dD] [0-7] ${HEX} ${HEX}`,
  `"u" [dD] [89abAB] ${HEX} ${HEX} ${BACKSLASH} "u" [dD] [c-fC-F] ${HEX} ${HEX}`,
].join(' | ');

/** Characters of the set, which by default has all, and the closing quote. */
export function jsonRun(rules: Rules, set = complement([])): CharacterRun {
  const any = () => [...spellings(complement(MUST_ESCAPE)), `${BACKSLASH} ${rules.name(ESCAPE)}`];
  return new CharacterRun(rules, complement(set).length === 0 ? any() : jsonSpellings(set), QUOTE);
}

/** EBNF for a JSON string that is none of `names`. */
export function stringOtherThan(rules: Rules, names: string[]): string {
  const anyRest = jsonRun(rules).between(0, Infinity);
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
