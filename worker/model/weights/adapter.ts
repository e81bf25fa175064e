// Reads a LoRA adapter as PEFT saves it. What would change the arithmetic in any other way is refused by name.
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { z } from 'zod';
import type { ModelConfig } from '../../architectures/config.js';
import { listTensorsIn, type StoredTensor } from '../../ground/checkpoint/safetensors.js';
import { ADAPTER_CONFIG, readModelJson } from '../../ground/hub/model-files.js';
import { widen } from '../../ground/onnx/floats.js';
import { byteLength } from '../../ground/onnx/tensor.js';
import { Refusal } from '../../ground/refusal.js';
import { checkedWeight, weightShapes } from './weights.js';

/** A linear module's output gains `b` [outputs, rank] times `a` [rank, inputs] times its input. `b` is scaled. */
export interface LowRank {
  rank: number;
  a: Float32Array;
  b: Float32Array;
}

const WEIGHTS = 'adapter_model.safetensors';
/** As in damage.ts. */
const largest = 2 ** 60;

const honoured = z.object({
  peft_type: z.literal('LORA', 'only LORA is supported').optional(),
  r: z.int().positive().default(8),
  lora_alpha: z.number().default(8),
  use_rslora: z.boolean().nullish(),
  rank_pattern: z.record(z.string(), z.int().positive()).nullish(),
  alpha_pattern: z.record(z.string(), z.number()).nullish(),
  bias: z.literal('none', 'only "none" is supported').nullish(),
  init_lora_weights: z
    .union([z.boolean(), z.enum(['gaussian', 'eva', 'orthogonal'])], 'this kind changes the base weights or the layer')
    .nullish(),
});

/** These concern training, or say which modules have tensors. Any other field must be unset, a future one too. */
const harmless = new Set(
  `task_type auto_mapping peft_version base_model_name_or_path revision inference_mode lora_dropout target_modules
  exclude_modules layers_to_transform layers_pattern fan_in_fan_out megatron_config megatron_core eva_config
  qalora_group_size ensure_weight_tying runtime_config`.split(/\s+/),
);
export const isUnset = (value: unknown) => !value || (typeof value === 'object' && Object.keys(value).length === 0);

/** `allowed` names further fields, which another engine honours. */
export function readAdapterConfig(folder: string, allowed: string[] = []): z.infer<typeof honoured> {
  const config = Object(readModelJson(folder, ADAPTER_CONFIG));
  const { data, error } = honoured.safeParse(config);
  if (!data) throw new Refusal(`${ADAPTER_CONFIG}: ${error.issues[0]?.path.join('.')}: ${error.issues[0]?.message}.`);
  const other = Object.keys(config).find(
    (key) => !(key in honoured.shape || harmless.has(key) || allowed.includes(key) || isUnset(config[key])),
  );
  if (other) throw new Refusal(`${ADAPTER_CONFIG}: ${other} is not supported.`);
  return data;
}

/** The value under the first pattern that matches the end of the module's name. */
function patterned(patterns: Record<string, number> | null | undefined, module: string): number | undefined {
  return Object.entries(patterns ?? {}).find(([pattern]) => {
    try {
      return new RegExp(`^(.*\\.)?(${pattern})$`).test(module);
    } catch {
      throw new Refusal(`${ADAPTER_CONFIG}: the pattern ${pattern} is not supported.`);
    }
  })?.[1];
}

/** The adapter's change to each module that it has, by transformers' name for that module. */
export function readAdapter(folder: string, model: ModelConfig, mostRank: number): Map<string, LowRank> {
  const missing = [ADAPTER_CONFIG, WEIGHTS].find((name) => !existsSync(join(folder, name)));
  if (missing) throw new Refusal(`The adapter has no ${missing}.`);
  const [config, shapes] = [readAdapterConfig(folder), weightShapes(model)];
  const pairs = new Map<string, Partial<Record<string, StoredTensor>>>();
  for (const [name, tensor] of listTensorsIn(folder, [WEIGHTS])) {
    // A live model's state has the adapter's own name before "weight".
    const [, module = '', side = ''] = /^(model\.layers\..+_proj)\.lora_([AB])(?:\.\w+)?\.weight$/.exec(name) ?? [];
    if (!shapes.has(`${module}.weight`) || pairs.get(module)?.[side]) {
      throw new Refusal(`${WEIGHTS} has ${name}, which is not the one lora_A or lora_B of a layer's projection.`);
    }
    pairs.set(module, { ...pairs.get(module), [side]: tensor });
  }
  if (pairs.size === 0) throw new Refusal(`${WEIGHTS} has no tensor.`);

  const changes = [...pairs].map(([module, pair]): [string, LowRank] => {
    const rank = patterned(config.rank_pattern, module) ?? config.r;
    if (rank > mostRank) throw new Refusal(`${module} has rank ${rank}, but --max-lora-rank is ${mostRank}.`);
    const [outputs = 0, inputs = 0] = shapes.get(`${module}.weight`) as number[];
    const alpha = patterned(config.alpha_pattern, module) ?? config.lora_alpha;
    const a = values(`${module}.lora_A.weight`, [rank, inputs], pair.A, 1);
    const b = values(
      `${module}.lora_B.weight`,
      [outputs, rank],
      pair.B,
      alpha / (config.use_rslora ? rank ** 0.5 : rank),
    );
    // Training starts one of the two from zero, and could never move both from there.
    if (![a, b].some((each) => each.some(Boolean))) {
      throw new Refusal(
        `${module}'s lora_A and lora_B are both zeros, so the adapter seems to be only partly written.`,
      );
    }
    return [module, { rank, a, b }];
  });
  return new Map(changes);
}

function values(name: string, shape: number[], tensor: StoredTensor | undefined, scale: number): Float32Array {
  if (!tensor) throw new Refusal(`${WEIGHTS} lacks the tensor ${name}.`);
  const weight = checkedWeight(name, shape, tensor);
  const bytes = new Uint8Array(byteLength(weight));
  weight.read(bytes, 0);
  const result = widen(weight.type, bytes);
  for (let at = 0; at < result.length; at++) {
    const value = (result[at] as number) * scale;
    if (Math.abs(value) > largest) throw new Refusal(`${name} holds values so large that the model would overflow.`);
    result[at] = value;
  }
  return result;
}
