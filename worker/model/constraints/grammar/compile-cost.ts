import { Refusal } from '../../../ground/refusal.js';
import { countWideClasses } from './ebnf-text.js';

/** XGrammar's time and memory grow with the square of the rules. This many take it most of the 30 s that it has. */
const MOST_RULES = 15_000;

/** The grammar costs more than the caller wanted to spend on this thread. */
export class TooCostly extends Error {
  constructor(readonly cost: number) {
    super();
  }
}

export function limitRules(count: number): void {
  if (count <= MOST_RULES) return;
  throw new Refusal(`it needs more than the limit of ${MOST_RULES} rules. Use fewer tools, properties or choices`);
}

/** A guess from the normal form: about the milliseconds that compiling takes. */
export function compileCost(printed: string, vocabSize: number): number {
  const rules = printed.match(/^\S+ ::= /gm)?.length ?? 0;
  limitRules(rules);
  return printed.length / 500 + (rules / 100) ** 2 + (countWideClasses(printed) * vocabSize) / 3300;
}
