import { randomInt } from 'node:crypto';
import { ApiError, invalid } from '../../ground/errors.js';
import { RawJson } from '../../ground/json/stringify.js';
import type { Model } from '../model.js';
import type { ModelDefaults } from './defaults.js';
import { requestedBudget, requestedThinkingBudget, type SamplingFields } from './fields.js';
import { boundForMask, checkReplayFields } from './replay.js';
import { needsMask } from './replay-fields.js';

export type LogprobsMode = 'processed' | 'tempered' | 'raw';

/** Below this, dividing by the temperature overflows, and the draw is greedy in all but name. */
const leastTemperature = 1e-5;

/** The values that leave the model's distribution as it is. */
export const neutral = {
  temperature: 1,
  top_p: 1,
  top_k: 0,
  min_p: 0,
  presence_penalty: 0,
  frequency_penalty: 0,
  repetition_penalty: 1,
};

/**
 * Fills in what a request left out: from `defaults`, then with the neutral value. The result has the request's field
 * names, so that it can be sent back as it is.
 */
export function resolveSettings(model: Model, fields: SamplingFields, defaults: ModelDefaults, name?: string) {
  const { tokenizer, description } = model;
  const setting = (name: keyof typeof neutral) => fields[name] ?? defaults[name] ?? neutral[name];
  const topP = setting('top_p');
  const asked = {
    temperature: setting('temperature') < leastTemperature ? 0 : setting('temperature'),
    topK: topP === 0 ? 1 : setting('top_k') < description.vocabSize ? Math.max(setting('top_k'), 0) : 0,
  };
  const { temperature, topK } = needsMask(fields) ? boundForMask(model, asked) : asked;
  checkReplayFields(model, fields);
  if (fields.allowed_token_ids?.length === 0) throw invalid('allowed_token_ids', 'allows no token');
  const unknown = fields.logits_processors?.find((name) => !description.logitsProcessors.includes(name));
  if (unknown !== undefined) {
    const loaded = description.logitsProcessors.join(', ') || 'none';
    throw invalid('logits_processors', `"${unknown}" is not loaded; --logits-processor has loaded: ${loaded}`);
  }
  return {
    seed: new RawJson(String(drawsSeed(fields) ? randomInt(2 ** 48 - 1) : fields.seed)),
    temperature,
    top_p: topP || 1,
    top_k: topK < description.vocabSize ? topK : 0,
    min_p: setting('min_p'),
    presence_penalty: setting('presence_penalty'),
    frequency_penalty: setting('frequency_penalty'),
    repetition_penalty: setting('repetition_penalty'),
    stop: fields.stop ? [fields.stop].flat() : [],
    stop_token_ids: tokenizer.check(fields.stop_token_ids ?? [], 'stop_token_ids'),
    ignore_eos: fields.ignore_eos ?? false,
    logit_bias: fields.logit_bias && resolveBias(model, fields.logit_bias),
    allowed_token_ids: fields.allowed_token_ids && tokenizer.check(fields.allowed_token_ids, 'allowed_token_ids'),
    forced_token_ids: fields.forced_token_ids && tokenizer.check(fields.forced_token_ids, 'forced_token_ids'),
    logits_processors: fields.logits_processors,
    vllm_xargs: fields.vllm_xargs ?? fields.extra_args,
    thinking_token_budget: resolveThinkingBudget(model, fields),
    include_stop_str_in_output: Boolean(fields.include_stop_str_in_output || fields.no_stop_trim),
    skip_special_tokens: fields.skip_special_tokens ?? true,
    logprobs_mode: (fields.logprobs_mode?.replace('_logprobs', '') ?? 'processed') as LogprobsMode,
    truncate_prompt_tokens: fields.truncate_prompt_tokens,
    truncation_side: fields.truncation_side,
    lora_path: model.resolveAdapter(name, fields.lora_path),
  };
}

export type Settings = ReturnType<typeof resolveSettings> & { max_tokens: number; min_tokens: number };

/** A budget that the output cannot spend is none. */
function resolveThinkingBudget(
  { description, tokenizer, reasoning }: Model,
  fields: SamplingFields,
): number | undefined {
  const budget = requestedThinkingBudget(fields) ?? -1;
  if (budget < 0 || budget >= Math.min(requestedBudget(fields) ?? Infinity, description.maxModelLen)) return undefined;
  const closes = (id: number) => tokenizer.vocabulary.token(id).text === reasoning.close;
  if (fields.allowed_token_ids?.some(closes) === false) {
    throw invalid('thinking_token_budget', `needs a ${reasoning.close} token among allowed_token_ids`);
  }
  return budget;
}

function resolveBias(model: Model, bias: Record<string, number>): Record<number, number> {
  return Object.fromEntries(
    Object.entries(bias).map(([key, value]) => {
      if (!/^-?\d+(\.\d+)?$/.test(key)) throw invalid('logit_bias', `the key "${key.slice(0, 40)}" is not a token ID`);
      const [id] = model.tokenizer.check([Number(key)], 'logit_bias');
      return [id, Math.max(-100, Math.min(100, value))];
    }),
  );
}

/** Truncates a prompt if asked, and settles its output's length. A default shrinks to fit; a request's own does not. */
export function fitContext(promptIds: number[], fields: SamplingFields, defaults: ModelDefaults, context: number) {
  const budget = requestedBudget(fields);
  const needed = budget ?? 1;
  const fitting = context - (budget ?? Math.min(defaults.max_tokens ?? 1, context - 1));
  const keep = fields.truncate_prompt_tokens === -1 ? fitting : fields.truncate_prompt_tokens;
  if (keep !== undefined && keep > 0 && keep < promptIds.length) {
    promptIds = fields.truncation_side === 'right' ? promptIds.slice(0, keep) : promptIds.slice(-keep);
  }
  if (promptIds.length === 0) throw invalid('prompt', 'has no tokens');
  if (promptIds.length + needed > context) {
    const message =
      `This model's maximum context length is ${context} tokens, but the request needs ${promptIds.length + needed}: ` +
      `${promptIds.length} in the prompt and ${needed} for the output.`;
    throw new ApiError('invalid', message, budget ? 'max_tokens' : 'prompt', 'context_length_exceeded');
  }
  const usual = Math.max(defaults.max_tokens ?? context, fields.min_tokens ?? 0);
  const maxTokens = budget ?? Math.min(usual, context - promptIds.length);
  const minTokens = fields.min_tokens ?? Math.min(defaults.min_tokens ?? 0, maxTokens);
  if (minTokens > maxTokens)
    throw invalid('min_tokens', `${minTokens} exceeds the output's budget of ${maxTokens} tokens`);
  return { promptIds, lengths: { max_tokens: maxTokens, min_tokens: minTokens } };
}

export const drawsSeed = ({ seed }: SamplingFields) => seed === undefined || seed === -1;
