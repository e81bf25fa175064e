import { Refusal } from '../ground/refusal.js';
import type { Runner } from './runner.js';

const length = 4;

/** Reads a few tokens into a block that no sequence has, and refuses weights that give no distribution worth the name. */
export function trialRun(runner: Pick<Runner, 'run'>, block: number, vocabSize: number): void {
  const [first = 0, ...targets] = Array.from({ length: length + 1 }, (_, at) =>
    Math.floor((at * vocabSize) / (2 * length)),
  );
  const span = { blocks: [block], start: 0, tokens: [first, ...targets.slice(0, -1)] };
  const scores = runner.run([], [{ ...span, scoring: { start: 1, targets, alternatives: 1 } }])[0]?.scores ?? [];
  if (scores.some(({ fault }) => fault))
    throw new Refusal('In a trial run, the new weights gave logits that are NaN or infinite.');
  if (scores.every(({ top }) => (top?.logprobs[0] as number) < 1e-5 - Math.log(vocabSize))) {
    throw new Refusal(
      'In a trial run, the new weights gave every token the same probability. Are they partly written?',
    );
  }
}
