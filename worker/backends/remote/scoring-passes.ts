// Two ways to have an engine score tokens that are known already. In both, they follow the leg's input.
import { v1 } from '../../../proto/contract.js';
import { unavailable } from '../../ground/refusal.js';
import {
  type EngineDialect,
  type Leg,
  possible,
  type SampledToken,
  type TokenScores,
  withSampling,
} from './engine-dialect.js';
import type { Mode } from './logprob-kinds.js';

/** What comes with each logprob: so many of the best tokens', and those of given tokens. */
export type Lists = Pick<v1.Sampling, 'givenTokenIds'> & { logprobs: number };

export const noLists: Lists = { logprobs: 0, givenTokenIds: [] };

/** How many one-token requests a sequence has in the engine at once. */
const STEPS_AT_ONCE = 8;
/** A sampled token is usually among so many of the best. */
const LISTED_FIRST = 8;

/** Reads the tokens as a prompt, which is fast, but gives only raw logprobs. */
export async function prefill(
  dialect: EngineDialect,
  leg: Leg,
  ids: number[],
  logprobs: number,
): Promise<TokenScores[]> {
  const submission = withSampling(leg.submission, { promptLogprobs: logprobs, givenTokenIds: [] });
  const inputIds = leg.inputIds.concat(ids).slice(0, dialect.longestScored);
  const from = leg.inputIds.length;
  const scores = inputIds.length > from ? await dialect.score({ ...leg, submission, inputIds }, from) : [];
  const rest = ids.slice(scores.length);
  if (rest.length === 0) return scores;
  return scores.concat(await replay(dialect, { ...leg, inputIds }, rest, 'raw', { ...noLists, logprobs }));
}

/** Takes the tokens through the engine's sampler, with only those stages that `mode` has. There must be no grammar. */
export async function replay(
  dialect: EngineDialect,
  leg: Leg,
  ids: number[],
  mode: Mode,
  lists: Lists,
): Promise<TokenScores[]> {
  const { sampling } = leg.submission;
  const temperature = (mode === 'tempered' && sampling.temperature) || 1;
  // A greedy draw's logprobs are those before temperature and filters.
  const drawn = sampling.temperature > 0 ? sampling : { ...sampling, temperature, topK: 0, topP: 1, minP: 0 };
  const settings = mode === 'processed' ? drawn : { temperature, topP: 1, repetitionPenalty: 1 };
  const submission = new v1.Submission({
    ...leg.submission,
    grammar: undefined,
    sampling: new v1.Sampling({ ...settings, ...lists, columns: [] }),
  });
  const minTokens = mode === 'processed' ? leg.minTokens : 0;
  const replayed = { ...leg, submission, seed: undefined, minTokens };
  if (dialect.forcesTokens && minTokens === 0)
    return generateAll(dialect, { ...replayed, forcedIds: ids, maxTokens: ids.length });

  const scores: TokenScores[] = [];
  while (scores.length < ids.length) {
    const steps = ids.slice(scores.length, scores.length + STEPS_AT_ONCE).map((id, offset) => {
      const at = scores.length + offset;
      const inputIds = leg.inputIds.concat(ids.slice(0, at));
      return (dialect.scoresGiven ? step : stepByGap)(
        dialect,
        { ...replayed, inputIds, maxTokens: 1, minTokens: Number(at < minTokens) },
        id,
      );
    });
    scores.push(...(await Promise.all(steps)));
  }
  return scores;
}

/** Has one token drawn, only to read the logprob that `id` has in its place. */
async function step(dialect: EngineDialect, leg: Leg, id: number): Promise<TokenScores> {
  const { logprobs, givenTokenIds } = leg.submission.sampling;
  const ask = (changes: v1.Sampling.$Properties) =>
    generateAll(dialect, { ...leg, submission: withSampling(leg.submission, changes) });
  const apart = logprobs && !dialect.listsBesideGiven;
  const [named, listed = named] = await Promise.all([
    ask({ givenTokenIds: [id, ...givenTokenIds], logprobs: apart ? 0 : logprobs }),
    apart ? ask({ givenTokenIds: [] }) : undefined,
  ]);
  const [logprob, ...given] = named[0]?.given ?? [];
  if (logprob === undefined) throw new Error('The engine left out the logprob of a given token.');
  return { logprob, given, alternatives: listed[0]?.alternatives };
}

/**
 * The same from lists of the best tokens alone. A token that is not listed is drawn against the best one, which shows the
 * gap between their logits. There must be no filters.
 */
async function stepByGap(dialect: EngineDialect, leg: Leg, id: number): Promise<TokenScores> {
  const { logprobs, temperature, allowedTokenIds } = leg.submission.sampling;
  const list = async (changes: v1.Sampling.$Properties) => {
    const [token] = await generateAll(dialect, { ...leg, submission: withSampling(leg.submission, changes) });
    return token?.alternatives ?? [];
  };
  const alternatives = await list({ logprobs: Math.max(logprobs ?? 0, LISTED_FIRST) });
  const listed = new Map(alternatives).get(id);
  const allowed = allowedTokenIds.length === 0 || allowedTokenIds.includes(id);
  if (listed !== undefined || !allowed) return { logprob: listed ?? -Infinity, alternatives };

  const [bestId, best] = alternatives.reduce((a, b) => (b[1] > a[1] ? b : a));
  const pair = new Map(await list({ logprobs: 2, temperature: 1, allowedTokenIds: [id, bestId] }));
  const gap = possible(pair.get(id)) - (pair.get(bestId) as number);
  return { logprob: best + gap / (temperature || 1), alternatives };
}

async function generateAll(dialect: EngineDialect, leg: Leg): Promise<SampledToken[]> {
  const tokens: SampledToken[] = [];
  for await (const chunk of dialect.generate(leg)) for (const token of chunk.tokens) tokens.push(token);
  if (tokens.length !== leg.maxTokens) throw unavailable('The engine broke off a scoring pass.');
  if (leg.forcedIds?.some((id, at) => id !== tokens[at]?.id))
    throw new Error('The engine did not take the forced tokens.');
  return tokens;
}
