// Written as rules in a row, a pattern with loops leaves XGrammar unsure of most tokens, and an ambiguous one makes it
// try each of them once for every way to match the text so far. A deterministic automaton has neither cost.
import { type AST, visitRegExpAST } from '@eslint-community/regexpp';
import { type CharacterSet, isWide, spellings } from './character-set.js';
import { type Language, Languages } from './languages.js';
import { asOneCharacter, parseRegex, translateRegex } from './regex.js';
import { Rules } from './rules.js';

const MOST_STATES = 256;
/** For all of a grammar's patterns together, so that many of them still compile in time. */
const MOST_WIDE_STATES = 128;
/** These bound the work that is spent on a pattern before it is given up. */
const MOST_CHARACTERS = 1000;
const MOST_LANGUAGES = 5000;

type Edges = Map<Language, CharacterSet>;

const isWideState = (edges: Edges) => isWide([...edges.values()].flat());

/** EBNF for a whole match and then `end`: an automaton if the pattern has loops and few states, or else rules in a row. */
export function wholeMatch(source: string, rules: Rules, spell = spellings, end = '""'): string {
  // This refuses what is not supported, so that the automaton meets only anchors that always hold.
  translateRegex(source, new Rules(), spell);
  const pattern = parseRegex(source);
  const languages = new Languages();
  const worth = source.length > MOST_CHARACTERS ? 0 : wideStatesWorth(pattern);
  const mostWide = Math.min(worth, MOST_WIDE_STATES - rules.wideStates);
  const first = mostWide > 0 ? either(languages, pattern.alternatives) : undefined;
  const states = first && explore(languages, first, mostWide);
  if (!states) return `${translateRegex(source, rules, spell).ebnf} ${end}`;

  const ruleOf = (state: Language): string =>
    rules.define(`state ${state.id} ${end} ${source}`, () => {
      const edges = states.get(state) as Edges;
      if (isWideState(edges)) rules.wideStates++;
      const moves = [...edges].flatMap(([next, set]) => spell(set).map((spelling) => `${spelling} ${ruleOf(next)}`));
      return [...(languages.canEnd(state, false) ? [end] : []), ...moves].join(' | ');
    });
  return ruleOf(first);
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

function either(languages: Languages, alternatives: AST.Alternative[]): Language {
  const languageOf = (node: AST.Element): Language => {
    const { element, min, max } = node.type === 'Quantifier' ? node : { element: node, min: 1, max: 1 };
    const set = asOneCharacter(element);
    if (set) return languages.run(set, min, max);
    if (node.type === 'Quantifier') return languages.repeat(languageOf(element), min, max);
    const isGroup = node.type === 'Group' || node.type === 'CapturingGroup';
    return isGroup ? either(languages, node.alternatives) : languages.empty;
  };
  return languages.or(
    alternatives.map(({ elements }) =>
      elements.reduceRight((rest, element) => languages.sequence(languageOf(element), rest), languages.empty),
    ),
  );
}

/** Undefined if there are too many states. */
function explore(languages: Languages, first: Language, mostWide: number): Map<Language, Edges> | undefined {
  const alphabet = languages.alphabet();
  const states = new Map<Language, Edges>([[first, new Map()]]);
  let wide = 0;
  for (const [state, edges] of states) {
    for (const characters of alphabet) {
      const next = languages.after(state, characters[0]?.[0] as number, false);
      if (next === languages.nothing) continue;
      edges.set(next, [...(edges.get(next) ?? []), ...characters]);
      if (!states.has(next)) states.set(next, new Map());
    }
    if (isWideState(edges)) wide++;
    if (states.size > MOST_STATES || wide > mostWide || languages.size > MOST_LANGUAGES) return undefined;
  }
  return states;
}
