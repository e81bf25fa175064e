// Matches a checkpoint's tensors against the ones that a configuration calls for.
import type { Weight } from '../onnx/graph.js';
import { byteLength, type FloatType } from '../onnx/tensor.js';
import { Refusal } from '../refusal.js';
import type { ModelConfig } from './config.js';
import { areEqual, listTensors, readBytes, type StoredTensor } from './safetensors.js';

export interface ModelWeight extends Weight {
  type: FloatType;
}

/** A model's tensors, under transformers' names. */
export type Weights = ReadonlyMap<string, ModelWeight>;

export const embeddingName = 'model.embed_tokens.weight';
export const headName = 'lm_head.weight';

const floatTypes: Record<string, FloatType> = { F32: 'float32', F16: 'float16', BF16: 'bfloat16' };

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
  if (!config.tiedEmbeddings) shapes.set(headName, [vocabSize, hiddenSize]);
  return shapes;
}

/** Checks names, shapes, types and file sizes now, and each tensor's values when it is read. */
export function openWeights(folder: string, config: ModelConfig): Weights {
  const stored = listTensors(folder);
  const head = stored.get(headName);
  if (config.tiedEmbeddings && head) {
    // Trainers save a tied matrix under either name, or both.
    stored.set(embeddingName, stored.get(embeddingName) ?? head);
    stored.delete(headName);
  }

  const weights = new Map<string, ModelWeight>();
  for (const [name, shape] of weightShapes(config)) {
    const tensor = stored.get(name);
    if (!tensor) throw new Refusal(`The checkpoint in ${folder} lacks the tensor ${name}.`);
    weights.set(name, checked(name, shape, tensor));
  }
  for (const [name, { file }] of stored) {
    if (weights.has(name) || name.endsWith('.rotary_emb.inv_freq')) continue;
    throw new Refusal(`${file} has the tensor ${name}, which is no part of this model.`);
  }
  return weights;
}

/** Refuses a tied model's checkpoint that has an output matrix of its own, which tying would drop. */
export function checkTied(folder: string, config: ModelConfig): void {
  if (!config.tiedEmbeddings) return;
  const stored = listTensors(folder);
  const [embedding, head] = [stored.get(embeddingName), stored.get(headName)];
  if (!embedding || !head || areEqual(embedding, head)) return;
  throw new Refusal(`${headName} in ${head.file} differs from ${embeddingName}, but this model ties the two.`);
}

function checked(name: string, shape: number[], { file, ...tensor }: StoredTensor): ModelWeight {
  const refuse = (fault: string) => new Refusal(`${name} in ${file} ${fault}.`);
  const type = floatTypes[tensor.dtype];
  if (!type) throw refuse(`has dtype ${tensor.dtype}, but only ${Object.keys(floatTypes).join(', ')} are supported`);
  if (`${tensor.shape}` !== `${shape}`) throw refuse(`has shape [${tensor.shape}], but the model needs [${shape}]`);
  if (tensor.bytes !== byteLength({ type, shape })) throw refuse(`has ${tensor.bytes} bytes, which is not its size`);
  return {
    type,
    shape,
    fill(bytes) {
      readBytes(file, tensor.offset, bytes);
      if (!allFinite(bytes, type)) throw refuse('holds a non-finite value (NaN or infinity)');
    },
  };
}

/** A value is NaN or infinite if all bits of its exponent are set. They lie in its last two bytes. */
function allFinite(bytes: Uint8Array, type: FloatType): boolean {
  const halves = new Uint16Array(bytes.buffer, bytes.byteOffset, bytes.length / 2);
  const exponent = type === 'float16' ? 0x7c00 : 0x7f80;
  const step = type === 'float32' ? 2 : 1;
  for (let at = step - 1; at < halves.length; at += step) {
    if (((halves[at] as number) & exponent) === exponent) return false;
  }
  return true;
}

export function weightNamed(weights: Weights, name: string): ModelWeight {
  const weight = weights.get(name);
  if (!weight) throw new Error(`No weight is named ${name}.`);
  return weight;
}

/** Stacks tensors along their first axis, so that one product computes all of them. */
export function stacked(weights: Weights, names: string[]): ModelWeight {
  const parts = names.map((name) => weightNamed(weights, name));
  const [{ type, shape }] = parts as [ModelWeight];
  if (parts.some((part) => part.type !== type)) throw new Refusal(`${names.join(', ')} must have the same dtype.`);
  return {
    type,
    shape: [parts.reduce((rows, part) => rows + (part.shape[0] as number), 0), ...shape.slice(1)],
    fill(bytes) {
      let offset = 0;
      for (const part of parts) {
        part.fill(bytes.subarray(offset, offset + byteLength(part)));
        offset += byteLength(part);
      }
    },
  };
}
