// Reads config.json as transformers 4 and 5 write it. A setting that would change the numbers is honoured or refused.
import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { z } from 'zod';
import { Refusal } from '../refusal.js';

export interface ModelConfig {
  vocabSize: number;
  hiddenSize: number;
  intermediateSize: number;
  layers: number;
  heads: number;
  kvHeads: number;
  headSize: number;
  maxPositions: number;
  normEpsilon: number;
  ropeTheta: number;
  llama3Rope?: z.infer<typeof llama3Rope>;
  tiedEmbeddings: boolean;
  qkvBias: boolean;
  outputBias: boolean;
  mlpBias: boolean;
  /** Queries and keys are normalized per head, as in Qwen3. */
  qkNorm: boolean;
}

const count = z.int().positive();
const positive = z.number().positive();
const supported = <const Value extends string | number>(...values: [Value, ...Value[]]) =>
  z.literal(values, { error: ({ input }) => `${JSON.stringify(input)} is not supported, only ${values.join(', ')}` });

const llama3Rope = z.object({
  factor: positive,
  low_freq_factor: positive,
  high_freq_factor: positive,
  original_max_position_embeddings: count,
});

const rope = z.looseObject({
  rope_type: supported('default', 'llama3').optional(),
  type: supported('default', 'llama3').optional(),
  rope_theta: positive.optional(),
  partial_rotary_factor: supported(1).optional(),
});

const family = z.object({
  model_type: supported('llama', 'qwen2', 'qwen3'),
  architectures: z.array(supported('LlamaForCausalLM', 'Qwen2ForCausalLM', 'Qwen3ForCausalLM')).optional(),
});

const settings = z.object({
  vocab_size: count,
  hidden_size: count,
  intermediate_size: count,
  num_hidden_layers: count,
  num_attention_heads: count,
  num_key_value_heads: count.optional(),
  head_dim: count.optional(),
  max_position_embeddings: count.optional(),
  rms_norm_eps: positive.default(1e-6),
  hidden_act: supported('silu', 'swish').optional(),
  tie_word_embeddings: z.boolean().default(false),
  attention_bias: z.boolean().default(false),
  mlp_bias: z.boolean().default(false),
  rope_theta: positive.default(10_000),
  rope_scaling: rope.optional(),
  rope_parameters: rope.optional(),
  partial_rotary_factor: supported(1).optional(),
  use_sliding_window: z.literal(false, 'sliding-window attention is not supported').optional(),
  layer_types: z.array(supported('full_attention')).optional(),
  quantization_config: z.never('quantized checkpoints are not supported').optional(),
});

export function readModelConfig(folder: string): ModelConfig {
  const file = join(folder, 'config.json');
  const json = readJson(file);
  const parse = <Shape>(schema: z.ZodType<Shape>, value: unknown): Shape => {
    const result = schema.safeParse(value);
    if (result.success) return result.data;
    const faults = result.error.issues.map(({ path, message }) => [...path, ` ${message}`].join(':'));
    throw new Refusal(`${file}: ${faults.join('; ')}`);
  };

  const { model_type: type } = parse(family, json);
  const given = parse(settings, json);
  const scaling = given.rope_scaling ?? given.rope_parameters;
  const heads = given.num_attention_heads;
  const kvHeads = given.num_key_value_heads ?? heads;
  const headSize = given.head_dim ?? (type === 'qwen3' ? 128 : Math.floor(given.hidden_size / heads));
  if (headSize % 16) throw new Refusal(`${file}: head_dim: ${headSize} is not supported, only multiples of 16`);
  if (heads % kvHeads) throw new Refusal(`${file}: num_key_value_heads: ${kvHeads} does not divide ${heads} heads`);

  return {
    vocabSize: given.vocab_size,
    hiddenSize: given.hidden_size,
    intermediateSize: given.intermediate_size,
    layers: given.num_hidden_layers,
    heads,
    kvHeads,
    headSize,
    maxPositions: given.max_position_embeddings ?? (type === 'llama' ? 2048 : 32_768),
    normEpsilon: given.rms_norm_eps,
    ropeTheta: scaling?.rope_theta ?? given.rope_theta,
    llama3Rope: (scaling?.rope_type ?? scaling?.type) === 'llama3' ? parse(llama3Rope, scaling) : undefined,
    tiedEmbeddings: given.tie_word_embeddings,
    qkvBias: type === 'qwen2' || given.attention_bias,
    outputBias: type !== 'qwen2' && given.attention_bias,
    mlpBias: type === 'llama' && given.mlp_bias,
    qkNorm: type === 'qwen3',
  };
}

/** The settings that decide a model's numbers. The length of its context does not. */
export function arithmeticOf({ maxPositions, ...arithmetic }: ModelConfig): Omit<ModelConfig, 'maxPositions'> {
  return arithmetic;
}

/** Refuses a checkpoint whose config.json, if it has one, calls for other arithmetic than the running model's. */
export function checkSameModel(folder: string, running: ModelConfig): void {
  const file = join(folder, 'config.json');
  if (!existsSync(file)) return;
  const show = (value: unknown) => JSON.stringify(value) ?? 'none';
  const differences = Object.entries(arithmeticOf(readModelConfig(folder))).flatMap(([name, value]) => {
    const own = running[name as keyof ModelConfig];
    return isDeepStrictEqual(value, own) ? [] : `${name} is ${show(value)}, not ${show(own)}`;
  });
  if (differences.length > 0) throw new Refusal(`${file} describes another model: ${differences.join('; ')}.`);
}

/** Parses a file that Python wrote, where null means absent. */
export function readJson(file: string): unknown {
  try {
    return JSON.parse(new TextDecoder().decode(readFileSync(file)), (_, value) => value ?? undefined);
  } catch (error) {
    throw new Refusal(`Cannot read ${file}: ${(error as Error).message}`);
  }
}
