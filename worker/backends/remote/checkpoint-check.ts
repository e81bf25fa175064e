// Engines load in place, and pass over a tensor that is missing or has a name that they do not know. So the worker looks at
// a checkpoint itself, in ways that hold for any architecture.
import { existsSync, readdirSync } from 'node:fs';
import { open } from 'node:fs/promises';
import { join } from 'node:path';
import { languageModelName } from '../../architectures/architecture.js';
import { embeddingName, headName } from '../../architectures/blocks/vocabulary.js';
import { FORMATS, listTensors, type StoredTensor } from '../../ground/checkpoint/safetensors.js';
import { areEqual } from '../../ground/checkpoint/source-tensor.js';
import { allFinite, floatTypes } from '../../ground/checkpoint/weight.js';
import { readTextConfig } from '../../ground/hub/model-files.js';
import { Refusal } from '../../ground/refusal.js';
import type { EngineControl } from './engine-control.js';

interface ModelConfig {
  model_type?: string;
  num_hidden_layers?: number;
  tie_word_embeddings?: boolean;
  rope_parameters?: ModelConfig;
  [setting: string]: unknown;
}

/** Tensors that trainers leave out, and that no text's logprob depends on. */
const OPTIONAL = /(^|\.)(rotary_emb|mtp|visual|vision_\w+|audio_\w+|embed_(vision|audio)|multi_modal_projector)\./;
/** Settings that only training reads, or that change no logprob. */
const INCIDENTAL =
  /_token_id$|dropout|pdrop|_coef$|jitter|^initializer_range$|^max_position_embeddings$|^num_nextn_|^mtp_/;
const CHUNK_BYTES = 2 ** 22;

const hasWeights = (folder: string) =>
  existsSync(folder) && readdirSync(folder).some((name) => FORMATS.some(({ isShard }) => isShard(name)));

/**
 * Releases of transformers nest a language model differently, and save a layer's experts apart or fused, and Granite's
 * under two sets of names. Each is brought to one name, and experts to a count of values.
 */
function layoutOf(tensors: Map<string, StoredTensor>) {
  const layout = new Map<string, { name: string; shape: number[] }>();
  for (const [name, { shape }] of tensors) {
    const key = name
      .replace(/^((model|language_model)\.)+/, '')
      .replace(/(?<=block_sparse_moe\.)(?=(in|out)put_linear\.)/, 'experts.')
      .replace('.router.layer.', '.router.');
    const [experts] = /^.*\.experts(?=\.)/.exec(key) ?? [];
    const values = (layout.get(experts ?? '')?.shape[0] ?? 0) + shape.reduce((a, b) => a * b, 1);
    layout.set(experts ?? key, experts ? { name: experts, shape: [values] } : { name, shape });
  }
  return layout;
}

function textConfig(folder: string): ModelConfig {
  const config = readTextConfig<ModelConfig>(folder);
  return { ...config.rope_parameters, ...config };
}

/** Where config.json is silent, transformers ties the head of some architectures. */
export const mayTieHead = (folder: string) => textConfig(folder).tie_word_embeddings ?? true;

/** An engine keeps the settings that it started with. Only numbers that both files have are compared, as releases of transformers write others. */
function checkSettings(folder: string, serving: ModelConfig): void {
  for (const [key, value] of Object.entries(textConfig(folder))) {
    const own = serving[key];
    if (typeof value !== 'number' || typeof own !== 'number' || value === own || INCIDENTAL.test(key)) continue;
    throw new Refusal(`config.json in ${folder} has ${key} ${value}, but the engine runs with ${own}.`);
  }
}

function checkStillSplit(tensors: Map<string, StoredTensor>, known: Map<string, StoredTensor>): void {
  const fused = [...tensors.keys()].find((name) => name.endsWith('.experts.gate_up_proj'));
  if (!fused || ![...known.keys()].some((name) => name.includes('.experts.0.'))) return;
  throw new Refusal(
    `The engine would pass over ${fused}. It needs a tensor for each expert, as save_pretrained writes.`,
  );
}

/** Compares a checkpoint with the `model`'s folder, and its tensors with the `serving` ones if the worker can see those. */
export function checkLayout(
  folder: string,
  model: string,
  serving: string,
  engine: Pick<EngineControl, 'readsFusedExperts'>,
): void {
  const config = textConfig(model);
  if (existsSync(join(folder, 'config.json'))) checkSettings(folder, config);
  const tensors = listTensors(folder);
  for (const [name, { saved, file }] of tensors) {
    if (saved === name || `model.${saved}` === name) continue;
    throw new Refusal(
      `${file} has the tensor ${saved}, which an engine knows only as ${name}. Save the unwrapped model.`,
    );
  }
  const named = (wanted: string) => [...tensors].find(([name]) => languageModelName(name) === wanted)?.[1];
  const embedding = named(embeddingName);
  const head = named(headName);
  if (config.tie_word_embeddings && embedding && head && !areEqual(embedding, head)) {
    throw new Refusal(`${headName} in ${head.file} differs from ${embeddingName}, but the engine ties the two.`);
  }
  const reference = [serving, model].find(hasWeights);
  if (!reference) return;
  const { num_hidden_layers: layers = Infinity } = config;
  const tied = mayTieHead(model);
  const layout = layoutOf(tensors);
  const known = listTensors(reference);
  if (engine.readsFusedExperts?.(config.model_type ?? '') === false) checkStillSplit(tensors, known);
  for (const [key, { name, shape }] of layoutOf(known)) {
    const found = layout.get(key);
    if (found && `${found.shape}` !== `${shape}`) {
      throw new Refusal(`${found.name} in ${folder} has shape [${found.shape}], but the model needs [${shape}].`);
    }
    // Layers past the last are for drafting.
    const drafts = Number(/^layers\.(\d+)\./.exec(key)?.[1]) >= layers;
    if (found || drafts || OPTIONAL.test(key) || (tied && key === headName)) continue;
    throw new Refusal(`The checkpoint in ${folder} lacks the tensor ${name}.`);
  }
}

/** A probe would miss a NaN in a token or an expert that it does not use. */
export async function checkValues(folder: string): Promise<void> {
  const chunk = Buffer.allocUnsafeSlow(CHUNK_BYTES);
  for (const [name, { file, dtype, shape, offset, bytes }] of listTensors(folder)) {
    const type = floatTypes[dtype];
    // A single number may be a bound, and so infinite.
    if (!type || shape.length === 0 || offset === undefined) continue;
    const handle = await open(file);
    try {
      for (let at = 0; at < bytes; at += CHUNK_BYTES) {
        const { bytesRead } = await handle.read(chunk, 0, Math.min(CHUNK_BYTES, bytes - at), offset + at);
        if (allFinite(chunk.subarray(0, bytesRead), type)) continue;
        throw new Refusal(`${name} in ${file} holds a non-finite value (NaN or infinity).`);
      }
    } finally {
      await handle.close();
    }
  }
}
