// A regular expression reaches a grammar as rules in a row (regex.ts) or as an automaton (automaton.ts).
//
// Rules in a row compile fast, and count to any bound. But with loops they leave XGrammar unsure of most tokens, and
// ambiguous ones make it try each token once for every way to match the text so far. An automaton has neither cost, and
// is also exact without anchors, with lookahead, and under a bound on length. But each state costs a pass over the vocabulary.
import { type AST, visitRegExpAST } from '@eslint-community/regexpp';
import { type Edges, explore, writeAutomaton } from './automaton.js';
import { contains, isWide, spellings } from './character-set.js';
import { jsonRun, jsonSpellings, QUOTE } from './json-string.js';
import { ANY_CHARACTER, Languages } from './languages.js';
import { asOneCharacter, parseRegex, translateRegex } from './regex.js';
import { searchFor, wholeMatches } from './regex-language.js';
import { Rules } from './rules.js';

/** Beyond these, rules in a row serve instead. The wide states are those of all of a grammar's patterns together. */
const BY_CHOICE = { states: 256, wideStates: 128, characters: 1000, languages: 5000 };
/** Where nothing else is exact. A state that takes any letter, beyond ASCII too, counts as four. */
const MOST_STATES = 2000;

export class TooManyStates extends Error {}

const isWideState = (edges: Edges) => isWide([...edges.values()].flat());

/** EBNF for a whole match and then `end`: an automaton if the pattern has loops and few states, or else rules in a row. */
export function wholeMatch(source: string, rules: Rules, spell = spellings, end = '""'): string {
  // This refuses what is not supported, so that the automaton meets only anchors that always hold.
  translateRegex(source, new Rules(), spell);
  const pattern = parseRegex(source);
  const languages = new Languages();
  const worth = source.length > BY_CHOICE.characters ? 0 : wideStatesWorth(pattern);
  let wideLeft = Math.min(worth, BY_CHOICE.wideStates - rules.wideStates);
  const affords = (edges: Edges, reached: number) => {
    if (isWideState(edges)) wideLeft--;
    return reached <= BY_CHOICE.states && wideLeft >= 0 && languages.size <= BY_CHOICE.languages;
  };
  const written = (edges: Edges) => {
    if (isWideState(edges)) rules.wideStates++;
  };
  const automaton = wideLeft > 0 ? explore(languages, wholeMatches(languages, pattern), { affords }) : undefined;
  const rule = automaton && writeAutomaton(rules, automaton, { key: `${end} ${source}`, spell, end, written });
  return rule ?? `${translateRegex(source, rules, spell).ebnf} ${end}`;
}

/** The JSON strings of such a length in which each pattern matches somewhere, as in JSON Schema. Undefined if there is none. */
export function matchingStrings(rules: Rules, patterns: string[], least: number, most: number): string | undefined {
  const languages = new Languages();
  const searches = patterns.map((pattern) => searchFor(languages, parseRegex(pattern)));
  // The first state differs from any later one with the same language, since `^` holds only there.
  const first = languages.sequence(
    languages.start,
    languages.and([...searches, languages.run(ANY_CHARACTER, least, most)]),
  );
  let cost = 0;
  const affords = (edges: Edges) => {
    cost += [...edges.values()].some((set) => contains(set, 0x4e00)) ? 4 : 1;
    return cost <= MOST_STATES;
  };
  const automaton = explore(languages, first, { affords, stopsAtRuns: true });
  if (!automaton) throw new TooManyStates();
  const rule = writeAutomaton(rules, automaton, {
    key: JSON.stringify([patterns, least, most]),
    spell: jsonSpellings,
    end: QUOTE,
    run: (run) => jsonRun(rules, run.set).between(run.least, run.most),
  });
  return rule && `${QUOTE} ${rule}`;
}

/**
 * A state that takes letters at large costs a pass over the vocabulary. A group that repeats is worth many of those,
 * several runs of no fixed length are worth a few, and any other pattern is fast as it is.
 */
function wideStatesWorth(pattern: AST.Pattern): number {
  let groups = 0;
  let runs = 0;
  visitRegExpAST(pattern, {
    onQuantifierEnter({ element, min, max }) {
      if (max > 1 && !asOneCharacter(element)) groups++;
      else if (max > min + 1) runs++;
    },
  });
  if (groups > 0) return 48;
  return runs > 1 ? 8 : 0;
}
