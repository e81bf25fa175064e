// A language's deterministic automaton, and that as EBNF with a rule for each state.
import type { CharacterSet } from './character-set.js';
import type { Language, Languages } from './languages.js';
import type { Rules } from './rules.js';

export type Edges = Map<Language, CharacterSet>;

export interface Automaton {
  first: Language;
  states: Map<Language, { accepting: boolean; edges: Edges }>;
}

interface Exploration {
  /** Is told of each state in turn, and how many have been reached. If it says no, there is no automaton. */
  affords(edges: Edges, reached: number): boolean;
  /** A run of one set of characters is not followed further. */
  stopsAtRuns?: boolean;
}

export function explore(languages: Languages, first: Language, how: Exploration): Automaton | undefined {
  const alphabet = languages.alphabet();
  const states: Automaton['states'] = new Map();
  const reached = new Set([first]);
  for (const language of reached) {
    const atStart = language === first;
    const edges: Edges = new Map();
    for (const characters of how.stopsAtRuns && language.kind === 'run' ? [] : alphabet) {
      const next = languages.after(language, characters[0]?.[0] as number, atStart);
      if (next === languages.nothing) continue;
      edges.set(next, [...(edges.get(next) ?? []), ...characters]);
      reached.add(next);
    }
    states.set(language, { accepting: languages.canEnd(language, atStart), edges });
    if (!how.affords(edges, reached.size)) return undefined;
  }
  return { first, states };
}

interface Notation {
  /** Automata with the same key share their rules. */
  key: string;
  /** The ways to write a character. */
  spell(set: CharacterSet): string[];
  /** EBNF for what follows a match. */
  end: string;
  /** EBNF for a run and the end, if the automaton `stopsAtRuns`. */
  run?(language: Extract<Language, { kind: 'run' }>): string;
  /** Is told of each state that gets a new rule. */
  written?(edges: Edges): void;
}

/** The name of the first state's rule, or undefined if no text is accepted. */
export function writeAutomaton(rules: Rules, automaton: Automaton, notation: Notation): string | undefined {
  const { key, spell, end, run, written } = notation;
  const live = liveStates(automaton);
  const ruleOf = (language: Language): string =>
    rules.define(`state ${language.id} ${key}`, () => {
      if (run && language.kind === 'run') return run(language);
      const { accepting, edges = new Map() as Edges } = automaton.states.get(language) ?? {};
      written?.(edges);
      const onward = [...edges].filter(([next]) => live.has(next));
      const moves = onward.flatMap(([next, set]) => spell(set).map((spelling) => `${spelling} ${ruleOf(next)}`));
      return [...(accepting ? [end] : []), ...moves].join(' | ');
    });
  return live.has(automaton.first) ? ruleOf(automaton.first) : undefined;
}

/** Those from which some text leads to a match. */
function liveStates({ states }: Automaton): Set<Language> {
  const live = new Set<Language>();
  for (let before = -1; before < live.size; ) {
    before = live.size;
    for (const [language, { accepting, edges }] of [...states].reverse()) {
      if (accepting || language.kind === 'run' || [...edges.keys()].some((next) => live.has(next))) live.add(language);
    }
  }
  return live;
}
