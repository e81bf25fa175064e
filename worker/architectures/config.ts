// Reads config.json as transformers 4 and 5 write it. A setting that would change the numbers is honoured or refused.

import { join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { z } from 'zod';
import { readModelJson } from '../ground/hub/model-files.js';
import { Refusal } from '../ground/refusal.js';
import { architectureOf, modelTypes } from './architectures.js';
import { count, flag, supported } from './config-keys.js';
import type { ModelConfig } from './model-config.js';
import { linearRope, llama3Rope, ropeParameters, yarnRope } from './rope-config.js';

type Json = Record<string, unknown>;

const family = z.object({
  model_type: supported(...modelTypes),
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
  partial_rotary_factor: z.number().positive().max(1).optional(),
  is_causal: z.literal(true, 'only causal attention is supported').optional(),
  transformers_weights: z.never('name the weights model.safetensors instead').optional(),
  quantization_config: z.never('quantized checkpoints are not supported').optional(),
});

export function readModelConfig(folder: string): ModelConfig {
  return parseModelConfig(readModelJson(folder, 'config.json'), join(folder, 'config.json'));
}

/** `file` names what was `written` in messages. */
export function parseModelConfig(written: Json, file: string): ModelConfig {
  const parse = <Shape>(schema: z.ZodType<Shape>, value: unknown): Shape => {
    const result = schema.safeParse(value);
    if (result.success) return result.data;
    const faults = result.error.issues.map(({ path, message }) => [...path, ` ${message}`].join(':'));
    throw new Refusal(`${file}: ${faults.join('; ')}`);
  };

  const { model_type: modelType } = parse(family, written);
  const architecture = architectureOf(modelType);
  const { defaults, respell = (keys) => keys } = architecture;
  // Once the defaults are in, Python's null means absent.
  const json = withoutNulls({ ...defaults, ...respell(languageModelKeys(written)) });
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
  const rotated = scaling?.partial_rotary_factor ?? given.partial_rotary_factor ?? 1;
  if (rotated !== 1 && !('partial_rotary_factor' in defaults)) {
    throw new Refusal(`${file}: partial_rotary_factor: ${rotated} is not supported, only 1`);
  }
  const rotarySize = Math.floor(headSize * rotated);
  if (rotarySize === 0 || rotarySize % 2) {
    throw new Refusal(`${file}: partial_rotary_factor: ${rotated} of a head is no whole number of pairs`);
  }

  // `arithmeticDigest` hashes this as JSON, and a fleet stores that. So the keys keep their order, also a family's own,
  // and a new one is undefined for every model that does not need it.
  return {
    modelType,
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
    rotarySize: rotated === 1 ? undefined : rotarySize,
    linearRope: ropeType === 'linear' ? parse(linearRope, scaled) : undefined,
    llama3Rope: ropeType === 'llama3' ? parse(llama3Rope, scaled) : undefined,
    yarnRope: yarn,
    tiedEmbeddings: given.tie_word_embeddings,
    ...parse(architecture.settings(given.num_hidden_layers), json),
  };
}

/** A model that also reads images has them in `text_config`, and only those about the whole checkpoint beside it. */
function languageModelKeys(written: Json): Json {
  if (!written.text_config) return written;
  const text: Json = Object(written.text_config);
  const ofCheckpoint = ['tie_word_embeddings', 'quantization_config', 'transformers_weights'];
  const outer = Object.entries(written).filter(([key]) => ofCheckpoint.includes(key) && !text[key]);
  return { ...text, ...Object.fromEntries(outer) };
}

/** The settings that decide a model's numbers. Its name and the length of its context do not. */
export function arithmeticOf({ modelType, maxPositions, ...arithmetic }: ModelConfig): Json {
  return arithmetic;
}

/** Refuses the config in `file` if it calls for other arithmetic than the running one. An update may untie the head. */
export function checkSameModel(config: ModelConfig, running: ModelConfig, file: string): void {
  const show = (value: unknown) => JSON.stringify(value) ?? 'none';
  const theirs = arithmeticOf(config);
  const ours = arithmeticOf(running);
  const differences = Object.keys({ ...theirs, ...ours })
    .filter((name) => name !== 'tiedEmbeddings' && !isDeepStrictEqual(theirs[name], ours[name]))
    .map((name) => `${name} is ${show(theirs[name])}, not ${show(ours[name])}`);
  if (differences.length > 0) throw new Refusal(`${file} describes another model: ${differences.join('; ')}.`);
}

function withoutNulls(value: unknown): unknown {
  if (typeof value !== 'object' || value === null || Array.isArray(value)) return value;
  return Object.fromEntries(
    Object.entries(value).flatMap(([key, item]) => (item === null ? [] : [[key, withoutNulls(item)]])),
  );
}
