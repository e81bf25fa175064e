// Processed logprobs, for an engine that takes its own before the filters. The best tokens show what the filters kept.
import type { v1 } from '../../../proto/contract.js';
import { type SampledToken, type TokenScores, topLogprobs } from './engine-dialect.js';

/** How far down top-p is followed. */
const NUCLEUS_TOKENS = 128;

/** How many of the best tokens `afterFilters` needs. */
export const listForFilters = ({ topK }: v1.Sampling) => topK || NUCLEUS_TOKENS;

/** The same where the engine has said what the filters kept. */
export function withinMask(
  { logprob = 0, alternatives = [], given, mask }: SampledToken,
  sampling: v1.Sampling,
): TokenScores {
  const members = new Set(alternatives.length > 0 || given?.length ? mask?.ids : []);
  const kept = (id: number, value: number) => (members.has(id) ? value - logprob + (mask?.logprob ?? 0) : -Infinity);
  return {
    logprob: mask?.logprob,
    alternatives: alternatives.map(([id, value]) => [id, kept(id, value)]),
    given: given?.map((value, at) => kept(sampling.givenTokenIds[at] as number, value)),
  };
}

/**
 * Top-p must be the only filter, or else there must be a top-k. A token that was `drawn` is kept, whichever side of the
 * edge rounding puts it on.
 */
export function afterFilters(scores: TokenScores, sampling: v1.Sampling, drawn: boolean): TokenScores {
  const { logprob = -Infinity, alternatives = [], given } = scores;
  const { topK, topP, minP } = sampling;
  const best = topLogprobs(alternatives, listForFilters(sampling)).logprobs ?? [];
  const floor = (best[0] ?? 0) + Math.log(minP);
  let mass = 0;
  let edge = Infinity;
  for (const value of best) {
    if (value < floor || (topP < 1 && mass >= topP)) break;
    mass += Math.exp(value);
    edge = value;
  }
  if (!topK && mass < topP) {
    // The nucleus is longer than the list. Its mass exceeds top_p by less than the last listed token's.
    mass = topP;
    edge = -Infinity;
  } else if (drawn && logprob < edge) {
    mass += Math.exp(logprob);
    edge = logprob;
  }
  const kept = (value: number) => (value < edge ? -Infinity : value - Math.log(mass));
  return {
    logprob: kept(logprob),
    alternatives: alternatives.map(([id, value]) => [id, kept(value)]),
    given: given?.map(kept),
  };
}
