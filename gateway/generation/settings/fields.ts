// The one sampling schema. Every dialect spreads these fields into its own.
import { z } from 'zod';
import { limits } from '../../ground/limits.js';
import { guardFields } from './guard.js';
import { refusedFields } from './refused-fields.js';
import { type Kept, replayFields } from './replay-fields.js';

export const isTokenIds = (value: unknown): value is number[] =>
  Array.isArray(value) && value.every((id) => typeof id === 'number');

/** A field that holds token IDs. Their values are left to `Tokenizer.check`. */
export const tokenIdsField = z
  .custom<number[]>(isTokenIds, 'expected a list of token IDs')
  .meta({ type: 'array', items: { type: 'integer' } });

export const nameField = z.string().max(limits.nameCharacters);
export const countField = z.int().min(0);
export const topLogprobsField = countField.describe('At most --max-logprobs');
export const choicesField = z.int().min(1).max(limits.n);

const isInt64 = (value: unknown) =>
  (typeof value === 'bigint' && BigInt.asIntN(64, value) === value) || Number.isSafeInteger(value);

export const seedField = z
  .custom<number | bigint>(isInt64, 'expected an integer from -2^63 to 2^63 - 1')
  .meta({ type: 'integer', format: 'int64', description: '-1 draws one' });

const stopString = z
  .string()
  .max(limits.stopCharacters)
  .refine((text) => text.isWellFormed(), 'holds half a character');
/** Clients say "no limit" with the largest integer that they have. */
const unbounded = (number: z.ZodNumber) =>
  z.preprocess((value) => (typeof value === 'bigint' ? Number(value) : value), number);
const penalty = z.number().min(-2).max(2);
const scalar = z.union([z.string(), z.number(), z.boolean()]);
const pluginArguments = z.record(
  z.string(),
  z.union([scalar, z.array(scalar)], 'expected a scalar or a flat list of them'),
);

export const thinkingBudgetField = unbounded(
  z.number().min(-1).refine(Number.isInteger, 'expected an integer'),
).describe('Tokens of reasoning before </think> is forced; -1 is no limit');

export const samplingFields = z
  .object({
    temperature: z.number().min(0).max(1e6),
    top_p: z.number().min(0).max(1),
    top_k: unbounded(z.number().min(-1).refine(Number.isInteger, 'expected an integer')),
    min_p: z.number().min(0).max(1),
    seed: seedField,
    stop: z.union(
      [stopString, z.array(stopString.min(1)).max(limits.stopStrings)],
      'expected a string or a list of strings',
    ),
    stop_token_ids: tokenIdsField,
    ignore_eos: z.boolean(),
    max_tokens: countField,
    max_completion_tokens: countField,
    max_output_tokens: countField,
    min_tokens: countField,
    presence_penalty: penalty,
    frequency_penalty: penalty,
    repetition_penalty: z.number().min(1e-6).max(1e6),
    logit_bias: z.record(z.string(), unbounded(z.number())),
    allowed_token_ids: tokenIdsField,
    forced_token_ids: tokenIdsField.describe(
      'The output begins with these, each with the logprob that it would have had',
    ),
    prompt_logprobs: topLogprobsField,
    logprob_token_ids: tokenIdsField.describe('Gives the logprobs of these tokens, in place of the best ones'),
    lora_path: nameField.describe("An adapter's name"),
    truncate_prompt_tokens: z.int().min(-1).refine(Boolean, 'expected -1 or at least 1'),
    truncation_side: z.enum(['left', 'right']),
    include_stop_str_in_output: z.boolean(),
    no_stop_trim: z.boolean(),
    skip_special_tokens: z.boolean(),
    spaces_between_special_tokens: z.boolean().describe('As with any tokenizer.json, no spaces are ever added'),
    logits_processors: z.array(nameField).max(16),
    vllm_xargs: pluginArguments,
    extra_args: pluginArguments.describe('The same as vllm_xargs'),
    logprobs_mode: z.enum(['processed', 'tempered', 'raw', 'processed_logprobs', 'raw_logprobs']),
    return_loss_mask: z.boolean().describe('Return 0 for each output token that was forced, and 1 for the others'),
    cache_salt: z.string().max(1024),
    priority: z.int32(),
    extra_key: z.string().max(1024).describe('A second cache_salt'),
    thinking_token_budget: thinkingBudgetField,
    max_thinking_tokens: thinkingBudgetField,
    custom_params: z.looseObject({
      thinking_budget: thinkingBudgetField.nullish(),
      return_top_p_token_ids: z.boolean().nullish().describe("Return sampling masks in slime's spelling"),
    }),
    ...guardFields,
    ...replayFields,
    ...refusedFields,
  })
  .partial().shape;

export type SamplingFields = z.infer<z.ZodObject<typeof samplingFields>> & {
  /** Anthropic's and OpenRouter's thinking budgets, on the routes that take messages. */
  thinking?: { budget_tokens?: number | null };
  reasoning?: { max_tokens?: number | null };
  kept?: Kept;
};

export const requestedBudget = (fields: SamplingFields) =>
  fields.max_output_tokens ?? fields.max_completion_tokens ?? fields.max_tokens;

export const requestedThinkingBudget = (fields: SamplingFields) =>
  fields.thinking_token_budget ??
  fields.max_thinking_tokens ??
  fields.custom_params?.thinking_budget ??
  fields.thinking?.budget_tokens ??
  fields.reasoning?.max_tokens ??
  undefined;
