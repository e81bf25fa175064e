// How many tokens to draft. Each choice is the one that is expected to give the most tokens for its cost, and its `yield`
// is that number, in tokens for the cost of a step without drafts. `costs` is a `StepCosts.curve`.
import type { Guess } from './lookup.js';

/** Of each sequence's guesses, those that are worth their rows. */
export function chooseGuesses(guesses: Guess[][], costs: number[]): { drafts: number[][]; yield: number } {
  const ranked = guesses.flat().sort((a, b) => b.chance - a.chance);
  let tokens = guesses.length;
  let best = { rows: 0, yield: tokens };
  for (const [at, { chance }] of ranked.entries()) {
    tokens += chance;
    const expected = tokens / (costs[at + 1] ?? Infinity);
    if (expected > best.yield) best = { rows: at + 1, yield: expected };
  }
  const chosen = new Set(ranked.slice(0, best.rows));
  const drafts = guesses.map((own) => own.filter((guess) => chosen.has(guess)).map(({ token }) => token));
  return { drafts, yield: best.yield };
}

/** How many tokens in all the int8 copy should draft, if it is right at each sequence's `rate`. */
export function chooseCoarse(
  sequences: { room: number; rate: number }[],
  costs: number[],
  tokenCost: number,
): { rows: number; yield: number } {
  let tokens = sequences.length;
  let rows = 0;
  let best = { rows, yield: tokens };
  for (let depth = 1; sequences.some(({ room }) => room >= depth); depth++) {
    for (const { rate } of sequences.filter(({ room }) => room >= depth)) {
      tokens += rate ** depth;
      rows++;
    }
    const expected = tokens / (depth * tokenCost + (costs[rows] ?? Infinity));
    if (expected > best.yield) best = { rows, yield: expected };
  }
  return best;
}
