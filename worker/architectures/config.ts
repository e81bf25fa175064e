// Reads config.json as transformers 4 and 5 write it. A setting that would change the numbers is honoured or refused.

import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { z } from 'zod';
import { readModelJson } from '../ground/hub/model-files.js';
import { Refusal } from '../ground/refusal.js';
import { type Architecture, count, type Features, flag, supported } from './architecture.js';
import { architectures } from './architectures.js';
import { type Llama3Rope, llama3Rope, ropeParameters, type YarnRope, yarnRope } from './rope-config.js';

export interface ModelConfig extends Features {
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
  llama3Rope?: Llama3Rope;
  yarnRope?: YarnRope;
  tiedEmbeddings: boolean;
}

const family = z.object({
  model_type: supported(...architectures.map(({ modelType }) => modelType)),
  // The class may be a trainer's wrapper, of any name. Only one with another kind of head is another model.
  architectures: z
    .array(
      z.string().refine((name) => !/Classification|QuestionAnswering/.test(name), {
        error: ({ input }) => `${input} is no causal language model`,
      }),
    )
    .nullish(),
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
  original_max_position_embeddings: count.optional(),
  rms_norm_eps: z.number().positive().default(1e-6),
  hidden_act: supported('silu', 'swish').optional(),
  tie_word_embeddings: flag,
  rope_theta: z.number().positive().default(10_000),
  rope_scaling: ropeParameters.optional(),
  rope_parameters: ropeParameters.optional(),
  partial_rotary_factor: supported(1).optional(),
  is_causal: z.literal(true, 'only causal attention is supported').optional(),
  transformers_weights: z.never('name the weights model.safetensors instead').optional(),
  quantization_config: z.never('quantized checkpoints are not supported').optional(),
});

export function readModelConfig(folder: string): ModelConfig {
  const file = join(folder, 'config.json');
  const parse = <Shape>(schema: z.ZodType<Shape>, value: unknown): Shape => {
    const result = schema.safeParse(value);
    if (result.success) return result.data;
    const faults = result.error.issues.map(({ path, message }) => [...path, ` ${message}`].join(':'));
    throw new Refusal(`${file}: ${faults.join('; ')}`);
  };

  const written = readModelJson<object>(folder, 'config.json');
  const { model_type: type } = parse(family, written);
  const { defaults, features } = architectures.find(({ modelType }) => modelType === type) as Architecture;
  // Once the defaults are in, Python's null means absent.
  const json = withoutNulls({ ...defaults, ...written });
  const given = parse(settings, json);
  const heads = given.num_attention_heads;
  const kvHeads = given.num_key_value_heads ?? heads;
  const headSize = given.head_dim ?? Number(defaults.head_dim ?? Math.floor(given.hidden_size / heads));
  if (headSize % 16) throw new Refusal(`${file}: head_dim: ${headSize} is not supported, only multiples of 16`);
  if (heads % kvHeads) throw new Refusal(`${file}: num_key_value_heads: ${kvHeads} does not divide ${heads} heads`);

  const positions = given.max_position_embeddings ?? Number(defaults.max_position_embeddings);
  const scaling = given.rope_scaling ?? given.rope_parameters;
  const ropeType = scaling?.rope_type ?? scaling?.type;
  const original = given.original_max_position_embeddings ?? scaling?.original_max_position_embeddings;
  const scaled = { ...scaling, original_max_position_embeddings: original };
  const yarn = ropeType === 'yarn' ? parse(yarnRope(positions), scaled) : undefined;
  const { windows, unrotatedLayers, ...options } = parse(features(given.num_hidden_layers), json);

  // `weightsDigest` hashes this as JSON, and workers of different releases must agree on that. So the keys keep their
  // order, and a new one is undefined for every model that does not need it.
  return {
    vocabSize: given.vocab_size,
    hiddenSize: given.hidden_size,
    intermediateSize: given.intermediate_size,
    layers: given.num_hidden_layers,
    heads,
    kvHeads,
    headSize,
    // Model cards have users add YaRN and leave `max_position_embeddings` as it was.
    maxPositions: Math.max(positions, yarn ? Math.floor(yarn.originalPositions * yarn.factor) : 0),
    normEpsilon: given.rms_norm_eps,
    ropeTheta: scaling?.rope_theta ?? given.rope_theta,
    llama3Rope: ropeType === 'llama3' ? parse(llama3Rope, scaled) : undefined,
    yarnRope: yarn,
    tiedEmbeddings: given.tie_word_embeddings,
    qkvBias: options.qkvBias,
    outputBias: options.outputBias,
    mlpBias: options.mlpBias,
    qkNorm: options.qkNorm,
    windows,
    unrotatedLayers,
  };
}

/** The settings that decide a model's numbers. The length of its context does not. */
export function arithmeticOf({ maxPositions, ...arithmetic }: ModelConfig): Omit<ModelConfig, 'maxPositions'> {
  return arithmetic;
}

/**
 * The configuration to read a checkpoint with: the running model's, with the tying of the folder's config.json, if it has
 * one. One that calls for any other arithmetic is refused.
 */
export function checkSameModel(folder: string, running: ModelConfig): ModelConfig {
  const file = join(folder, 'config.json');
  if (!existsSync(file)) return running;
  const show = (value: unknown) => JSON.stringify(value) ?? 'none';
  const { tiedEmbeddings, ...fixed } = arithmeticOf(readModelConfig(folder));
  const differences = Object.entries(fixed).flatMap(([name, value]) => {
    const own = running[name as keyof ModelConfig];
    return isDeepStrictEqual(value, own) ? [] : `${name} is ${show(value)}, not ${show(own)}`;
  });
  if (differences.length > 0) throw new Refusal(`${file} describes another model: ${differences.join('; ')}.`);
  return { ...running, tiedEmbeddings };
}

function withoutNulls(value: unknown): unknown {
  if (typeof value !== 'object' || value === null || Array.isArray(value)) return value;
  return Object.fromEntries(
    Object.entries(value).flatMap(([key, item]) => (item === null ? [] : [[key, withoutNulls(item)]])),
  );
}
