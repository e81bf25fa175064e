// Matches a checkpoint's tensors against the ones that a configuration calls for.

import type { ModelConfig } from '../../architectures/config.js';
import { areEqual, listTensors, readBytes, type StoredTensor } from '../../ground/checkpoint/safetensors.js';
import { byteLength, type FloatType } from '../../ground/onnx/tensor.js';
import { Refusal } from '../../ground/refusal.js';

export interface ModelWeight {
  type: FloatType;
  shape: number[];
  /** Fills `bytes`, which start at a multiple of four in their buffer, from the tensor's byte `start` on. */
  read(bytes: Uint8Array, start: number): void;
}

/** A model's tensors, under transformers' names. A tied head is the same object as the embedding. */
export type Weights = ReadonlyMap<string, ModelWeight>;

export const embeddingName = 'model.embed_tokens.weight';
export const headName = 'lm_head.weight';

export const floatTypes: Record<string, FloatType> = { F32: 'float32', F16: 'float16', BF16: 'bfloat16' };

/** Every model has a head of its own here, since an update may untie it. */
export function weightShapes(config: ModelConfig): Map<string, number[]> {
  const { vocabSize, hiddenSize, intermediateSize, headSize } = config;
  const shapes = new Map([[embeddingName, [vocabSize, hiddenSize]]]);
  const linear = (name: string, outputs: number, inputs: number, bias: boolean) => {
    shapes.set(`${name}.weight`, [outputs, inputs]);
    if (bias) shapes.set(`${name}.bias`, [outputs]);
  };
  for (let index = 0; index < config.layers; index++) {
    const layer = `model.layers.${index}`;
    shapes.set(`${layer}.input_layernorm.weight`, [hiddenSize]);
    linear(`${layer}.self_attn.q_proj`, config.heads * headSize, hiddenSize, config.qkvBias);
    linear(`${layer}.self_attn.k_proj`, config.kvHeads * headSize, hiddenSize, config.qkvBias);
    linear(`${layer}.self_attn.v_proj`, config.kvHeads * headSize, hiddenSize, config.qkvBias);
    linear(`${layer}.self_attn.o_proj`, hiddenSize, config.heads * headSize, config.outputBias);
    if (config.qkNorm) shapes.set(`${layer}.self_attn.q_norm.weight`, [headSize]);
    if (config.qkNorm) shapes.set(`${layer}.self_attn.k_norm.weight`, [headSize]);
    shapes.set(`${layer}.post_attention_layernorm.weight`, [hiddenSize]);
    linear(`${layer}.mlp.gate_proj`, intermediateSize, hiddenSize, config.mlpBias);
    linear(`${layer}.mlp.up_proj`, intermediateSize, hiddenSize, config.mlpBias);
    linear(`${layer}.mlp.down_proj`, hiddenSize, intermediateSize, config.mlpBias);
  }
  shapes.set('model.norm.weight', [hiddenSize]);
  shapes.set(headName, [vocabSize, hiddenSize]);
  return shapes;
}

/** Checks names, shapes, types and file sizes now, and each tensor's values when it is read. */
export function openWeights(folder: string, config: ModelConfig): Weights {
  const stored = listTensors(folder);
  const [embedding, head] = [stored.get(embeddingName), stored.get(headName)];
  // Trainers save a tied matrix under either name, or both. Two that differ are both used, as in transformers.
  const tied = config.tiedEmbeddings && (!embedding || !head || areEqual(embedding, head));
  if (tied && head && !embedding) stored.set(embeddingName, head);

  const weights = new Map<string, ModelWeight>();
  for (const [name, shape] of weightShapes(config)) {
    if (tied && name === headName) {
      weights.set(name, weightNamed(weights, embeddingName));
      continue;
    }
    const tensor = stored.get(name);
    if (!tensor) throw new Refusal(`The checkpoint in ${folder} lacks the tensor ${name}.`);
    weights.set(name, checkedWeight(name, shape, tensor));
  }
  for (const [name, { file }] of stored) {
    // Another head, such as a critic's, changes no logit. Anything more inside the model would.
    if (weights.has(name) || name.includes('.rotary_emb.') || !/^(model|lm_head)\./.test(name)) continue;
    throw new Refusal(`${file} has the tensor ${name}, which is no part of this model.`);
  }
  return weights;
}

export function checkedWeight(name: string, shape: number[], { file, ...tensor }: StoredTensor): ModelWeight {
  const refuse = (fault: string) => new Refusal(`${name} in ${file} ${fault}.`);
  const type = floatTypes[tensor.dtype];
  if (!type) throw refuse(`has dtype ${tensor.dtype}, but only ${Object.keys(floatTypes).join(', ')} are supported`);
  if (`${tensor.shape}` !== `${shape}`) throw refuse(`has shape [${tensor.shape}], but the model needs [${shape}]`);
  if (tensor.bytes !== byteLength({ type, shape })) throw refuse(`has ${tensor.bytes} bytes, which is not its size`);
  return {
    type,
    shape,
    read(bytes, start) {
      readBytes(file, tensor.offset + start, bytes);
      if (!allFinite(bytes, type)) throw refuse('holds a non-finite value (NaN or infinity)');
    },
  };
}

/** The bits of the exponents in a 32-bit word. */
const exponentBits = { float32: 0x7f800000, bfloat16: 0x7f807f80, float16: 0x7c007c00 };

/** A value is NaN or infinite if all bits of its exponent are set. Adding one to the exponent then reaches the sign. */
export function allFinite(bytes: Uint8Array, type: FloatType): boolean {
  const words = new Int32Array(bytes.buffer, bytes.byteOffset, bytes.length >> 2);
  const exponents = exponentBits[type];
  const [ones, signs] = [exponents & ~(exponents << 1), (exponents << 1) & ~exponents];
  let carries = bytes.length % 4 ? (((bytes.at(-1) as number) << 8) | (bytes.at(-2) as number)) & exponents : 0;
  carries += ones;
  for (let at = 0; at < words.length; at++) carries |= (((words[at] as number) & exponents) + ones) | 0;
  return (carries & signs) === 0;
}

export function weightNamed(weights: Weights, name: string): ModelWeight {
  const weight = weights.get(name);
  if (!weight) throw new Error(`No weight is named ${name}.`);
  return weight;
}
