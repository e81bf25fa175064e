import { FORMATS } from './formats.js';
import { jsonRun, jsonSpellings, QUOTE } from './json-string.js';
import { matchingStrings, TooManyStates, wholeMatch } from './patterns.js';
import { anchoring, translateRegex } from './regex.js';
import { Rules } from './rules.js';
import { refuseKeyword, type Schema } from './schema-keywords.js';

/** EBNF for the strings that a schema allows. A pattern for the whole string takes the place of a format. */
export function schemaString(
  rules: Rules,
  { patterns = [], format = '', minLength = 0, maxLength = Infinity }: Schema,
): string {
  if (minLength > maxLength) refuseKeyword('minLength', 'exceeds "maxLength"');
  const forms = FORMATS.get(format);
  if (patterns.length === 0 && !forms) return `${QUOTE} ${jsonRun(rules).between(minLength, maxLength)}`;
  if (patterns.length === 0 && forms?.length === 0)
    refuseKeyword('format', `"${format}" is not supported`, 'Give a "pattern" for it');

  const fits = (regex: string) => {
    const { shortest, longest } = translateRegex(regex, new Rules(), jsonSpellings);
    return shortest >= minLength && longest <= maxLength;
  };
  let strings: string | undefined;
  try {
    const anchored = patterns.map(anchoring);
    // Rules in a row compile faster than an automaton, and count to any bound.
    const simple = patterns.length === 0 ? forms : `${anchored}` === 'plain' ? patterns : undefined;
    const fitting = simple?.find(fits);
    if (fitting !== undefined) return `${QUOTE} ${wholeMatch(fitting, rules, jsonSpellings, QUOTE)}`;
    const form = forms?.[0] && anchored.every((each) => each === 'open') ? [`^(?:${forms[0]})$`] : [];
    strings = matchingStrings(rules, [...patterns, ...form], minLength, maxLength);
  } catch (error) {
    if (!(error instanceof TooManyStates)) refuseKeyword('pattern', `cannot be enforced: ${(error as Error).message}`);
    const keyword = maxLength < Infinity ? 'maxLength' : minLength > 0 ? 'minLength' : 'pattern';
    refuseKeyword(
      keyword,
      'needs too large a grammar here',
      'Give one pattern that holds the bounds, as "^[a-z]{1,500}$" does',
    );
  }
  return strings ?? refuseKeyword(patterns.length > 0 ? 'pattern' : 'format', 'allows no string here');
}
