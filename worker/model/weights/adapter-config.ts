// Reads PEFT's adapter_config.json. What cannot be served as PEFT computes it is refused by name.
import { z } from 'zod';
import type { Source } from '../../ground/checkpoint/source.js';
import { ADAPTER_CONFIG } from '../../ground/hub/model-files.js';
import { Refusal } from '../../ground/refusal.js';

export const ADAPTER_WEIGHTS = 'adapter_model.safetensors';

/** The other kinds take something from the base that only PEFT's own run can tell. */
const INITS = ['gaussian', 'eva', 'orthogonal', 'mica', 'nora', 'olora'] as const;
const CONVERT =
  'this kind changes the base weights. Save the adapter with path_initial_model_for_weight_conversion, or serve the ' +
  'changed weights and set this to true';

const ids = z.array(z.int().nonnegative());
const honoured = z.object({
  peft_type: z.literal('LORA', 'only LORA is supported').optional(),
  r: z.int().positive().default(8),
  lora_alpha: z.number().default(8),
  use_rslora: z.boolean().nullish(),
  rank_pattern: z.record(z.string(), z.int().positive()).nullish(),
  alpha_pattern: z.record(z.string(), z.number()).nullish(),
  target_parameters: z.array(z.string()).nullish(),
  peft_version: z.string().nullish(),
  bias: z.enum(['none', 'all', 'lora_only']).nullish(),
  init_lora_weights: z.union([z.boolean(), z.string().toLowerCase().pipe(z.enum(INITS, CONVERT))], CONVERT).nullish(),
  use_dora: z.boolean().nullish(),
  lora_bias: z.boolean().nullish(),
  modules_to_save: z.array(z.string()).nullish(),
  trainable_token_indices: z.union([ids, z.record(z.string(), ids)]).nullish(),
  ensure_weight_tying: z.boolean().nullish(),
  alora_invocation_tokens: ids.nullish(),
  use_bdlora: z.object({ nblocks: z.int().positive() }).nullish(),
});

/** These concern training, or say which modules have tensors. Any other field must be unset, a future one too. */
const harmless = new Set(
  `task_type auto_mapping base_model_name_or_path revision inference_mode lora_dropout target_modules
  exclude_modules layers_to_transform layers_pattern fan_in_fan_out megatron_config megatron_core eva_config
  use_qalora qalora_group_size velora_config monteclora_config runtime_config`.split(/\s+/),
);
export const isUnset = (value: unknown) => !value || (typeof value === 'object' && Object.keys(value).length === 0);

export type AdapterConfig = z.infer<typeof honoured>;

export function readAdapterConfig(source: Source): AdapterConfig {
  const config = Object(source.json(ADAPTER_CONFIG));
  const { data, error } = honoured.safeParse(config);
  if (!data) throw new Refusal(`${ADAPTER_CONFIG}: ${error.issues[0]?.path.join('.')}: ${error.issues[0]?.message}.`);
  const other = Object.keys(config).find(
    (key) => !(key in honoured.shape || harmless.has(key) || isUnset(config[key])),
  );
  if (other) throw new Refusal(`${ADAPTER_CONFIG}: ${other} is not supported.`);
  return data;
}
