import { z } from 'zod';
import { validate } from '../../ground/validation.js';
import { samplingFields } from './fields.js';

const modelDefaults = z.object(samplingFields).pick({
  temperature: true,
  top_p: true,
  top_k: true,
  min_p: true,
  presence_penalty: true,
  frequency_penalty: true,
  repetition_penalty: true,
  max_tokens: true,
  min_tokens: true,
});

/** What a request gets for a setting that it leaves out, before the neutral value. */
export type ModelDefaults = z.infer<typeof modelDefaults>;

export function readModelDefaults(config: Record<string, unknown>): ModelDefaults {
  try {
    const lengths = { max_tokens: config.max_new_tokens ?? null, min_tokens: config.min_new_tokens ?? null };
    return validate(modelDefaults, { ...config, ...lengths });
  } catch (error) {
    throw new Error(`generation_config.json: ${(error as Error).message}. --generation-config none skips the file.`);
  }
}

/** Every field by which a request gets token IDs back. */
const tokenIdFlags = [
  'return_token_ids',
  'return_prompt_token_ids',
  'return_input_ids_in_sglext',
  'return_output_ids_in_sglext',
  'return_tokens_as_token_ids',
  'return_meta_info',
  'return_loss_mask',
  'return_sampling_mask',
  'enable_response_messages',
];

export const asksForTokenIds = (fields: Record<string, unknown>) => tokenIdFlags.some((flag) => fields[flag] === true);
