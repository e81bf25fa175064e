// The JSON strings that match several patterns and have a length within bounds, as an automaton written in EBNF. This
// is exact where putting rules in a row is not: for a pattern without anchors, for lookahead, and for a bound on length.
import type { AST } from '@eslint-community/regexpp';
import { Refusal } from '../../../ground/refusal.js';
import { type CharacterSet, contains } from './character-set.js';
import { jsonRun, jsonSpellings, QUOTE } from './json-string.js';
import { ANY_CHARACTER, type Language, Languages } from './languages.js';
import { asOneCharacter, hasAssertion, parseRegex, unsupported } from './regex.js';
import type { Rules } from './rules.js';

/** XGrammar passes over the vocabulary for each state. One that takes any letter, beyond ASCII too, counts as four. */
const MOST_STATES = 2000;

export class TooManyStates extends Error {}

interface State {
  accepting: boolean;
  edges: Map<Language, CharacterSet>;
}

/** As in JSON Schema, a pattern may match anywhere in the string. Undefined if no string is left. */
export function matchingStrings(rules: Rules, patterns: string[], least: number, most: number): string | undefined {
  const languages = new Languages();
  const searches = patterns.map((pattern) => searchFor(languages, parseRegex(pattern)));
  // The first state differs from any later one with the same language, since `^` holds only there.
  const first = languages.sequence(
    languages.start,
    languages.and([...searches, languages.run(ANY_CHARACTER, least, most)]),
  );
  const states = explore(languages, first);

  const live = new Set<Language>();
  for (let before = -1; before < live.size; ) {
    before = live.size;
    for (const [language, { accepting, edges }] of [...states].reverse()) {
      if (accepting || language.kind === 'run' || [...edges.keys()].some((next) => live.has(next))) live.add(language);
    }
  }

  const key = JSON.stringify([patterns, least, most]);
  const ruleOf = (language: Language): string =>
    rules.define(`${key} ${language.id}`, () => {
      if (language.kind === 'run') return jsonRun(rules, language.set).between(language.least, language.most);
      const { accepting, edges } = states.get(language) as State;
      const onward = [...edges].filter(([next]) => live.has(next));
      const moves = onward.flatMap(([next, set]) =>
        jsonSpellings(set).map((spelling) => `${spelling} ${ruleOf(next)}`),
      );
      return [...(accepting ? [QUOTE] : []), ...moves].join(' | ');
    });
  return live.has(first) ? `${QUOTE} ${ruleOf(first)}` : undefined;
}

/** Tests texts in linear time, which JavaScript's own matching does not promise. */
export function matcherOf(pattern: string): (text: string) => boolean {
  const languages = new Languages();
  const search = searchFor(languages, parseRegex(pattern));
  return (text) => {
    const rest = [...text].reduce(
      (left, character, at) => languages.after(left, character.codePointAt(0) as number, at === 0),
      search,
    );
    return languages.canEnd(rest, text === '');
  };
}

/** A run of one set of characters is not followed further, since it has a shorter spelling. */
function explore(languages: Languages, first: Language): Map<Language, State> {
  const alphabet = languages.alphabet();
  const states = new Map<Language, State>();
  const reached = new Set([first]);
  let cost = 0;
  for (const language of reached) {
    const atStart = language === first;
    const edges = new Map<Language, CharacterSet>();
    for (const characters of language.kind === 'run' ? [] : alphabet) {
      const next = languages.after(language, characters[0]?.[0] as number, atStart);
      if (next === languages.nothing) continue;
      edges.set(next, [...(edges.get(next) ?? []), ...characters]);
      reached.add(next);
    }
    states.set(language, { accepting: languages.canEnd(language, atStart), edges });
    cost += [...edges.values()].some((set) => contains(set, 0x4e00)) ? 4 : 1;
    if (cost > MOST_STATES) throw new TooManyStates();
  }
  return states;
}

function searchFor(languages: Languages, { alternatives }: AST.Pattern): Language {
  const { everything, empty } = languages;

  const either = (options: AST.Alternative[], rest: Language): Language =>
    languages.or(options.map(({ elements }) => elements.reduceRight((later, element) => before(element, later), rest)));

  /** The texts that start with a match of the node, and go on as `rest` allows. */
  function before(node: AST.Element, rest: Language): Language {
    if (node.type === 'Assertion') {
      if (node.kind === 'start') return languages.sequence(languages.start, rest);
      if (node.kind === 'end') return languages.and([empty, rest]);
      if (node.kind !== 'lookahead') throw unsupported(node);
      const ahead = either(node.alternatives, everything);
      return languages.and([node.negate ? languages.not(ahead) : ahead, rest]);
    }
    if (node.type === 'Group' || node.type === 'CapturingGroup') {
      if (node.type === 'Group' && node.modifiers) throw unsupported(node);
      return hasAssertion(node)
        ? either(node.alternatives, rest)
        : languages.sequence(either(node.alternatives, empty), rest);
    }
    const { element, min, max } = node.type === 'Quantifier' ? node : { element: node, min: 1, max: 1 };
    const set = asOneCharacter(element);
    if (set) return languages.sequence(languages.run(set, min, max), rest);
    if (node.type !== 'Quantifier') throw unsupported(node);
    if (!hasAssertion(element)) return languages.sequence(languages.repeat(before(element, empty), min, max), rest);
    if (max !== 1) throw new Refusal(`${node.raw} repeats an anchor or a lookahead`);
    return languages.or([before(element, rest), min === 0 ? rest : languages.nothing]);
  }

  return languages.or(
    alternatives.map((option) => {
      const match = either([option], everything);
      return option.elements[0]?.raw === '^' ? match : languages.sequence(everything, match);
    }),
  );
}
