import { Refusal } from '../../refusal.js';
import { countWideClasses } from './ebnf-text.js';

/** XGrammar's time and memory grow with the square of the rules. This many take it most of the 30 s that it has. */
const MOST_RULES = 15_000;

/** The grammar costs more than the caller wanted to spend on this thread. */
export class TooCostly extends Error {
  constructor(readonly cost: number) {
    super();
  }
}

/** A guess from the normal form: about the milliseconds that compiling takes with a vocabulary of 50,000 tokens. */
export function compileCost(printed: string): number {
  const rules = printed.match(/^\S+ ::= /gm)?.length ?? 0;
  if (rules > MOST_RULES) {
    throw new Refusal(
      `it needs ${rules} rules, and the limit is ${MOST_RULES}. Use fewer tools, properties or choices`,
    );
  }
  return printed.length / 500 + (rules / 100) ** 2 + 15 * countWideClasses(printed);
}
