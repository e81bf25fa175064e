import { Refusal } from '../ground/refusal.js';
import type { Span } from './decoder/feeds.js';
import type { Runner } from './runner.js';

/** The model's own logprob of each token after the first. No step is longer than `stride`. */
export function scoreProbe(runner: Pick<Runner, 'run'>, { tokens, ...place }: Omit<Span, 'start'>, stride: number) {
  const logprobs: number[] = [];
  for (let start = 0; start < tokens.length - 1; start += stride) {
    const targets = tokens.slice(start + 1, start + 1 + stride);
    const span = { ...place, start, tokens: tokens.slice(start, start + targets.length) };
    const [outcome] = runner.run([], [{ ...span, scoring: { start: start + 1, targets, alternatives: 0 } }]);
    for (const { logprob, fault } of outcome?.scores ?? []) {
      if (fault) throw new Refusal('On the probe, the new weights gave logits that are NaN or infinite.');
      logprobs.push(logprob);
    }
  }
  return logprobs;
}
