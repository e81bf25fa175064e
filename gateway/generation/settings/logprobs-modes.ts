// Under most settings some of the three kinds of logprob are the same numbers. Those are computed and stored once.
import type { LogprobsMode, Settings } from './settings.js';

/** For each column of a turn, the plainest mode that gives its numbers. Columns with the same mode are equal. */
export type ColumnModes = Record<'logprobs' | 'tempered' | 'raw', LogprobsMode>;

/** The settings may be those of a stored turn. */
export function columnModes(settings: Omit<Settings, 'seed'>, grammar: unknown): ColumnModes {
  const { temperature, top_p, top_k, min_p, presence_penalty, frequency_penalty, repetition_penalty } = settings;
  const filtered = temperature !== 0 && (top_p < 1 || top_k > 0 || min_p > 0);
  const penalized = presence_penalty || frequency_penalty || repetition_penalty !== 1 || settings.logit_bias;
  const steered = settings.logits_processors?.length || settings.thinking_token_budget !== undefined;
  const masked = grammar || settings.allowed_token_ids || settings.min_tokens || steered;
  const tempered = temperature === 0 || temperature === 1 ? 'raw' : 'tempered';
  const plainest = {
    raw: 'raw',
    tempered,
    processed: filtered || penalized || masked ? 'processed' : tempered,
  } as const;
  return { logprobs: plainest[settings.logprobs_mode], tempered, raw: 'raw' };
}
