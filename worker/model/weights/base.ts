// Matches a checkpoint's tensors against the ones that the model's program asks for.
import { join } from 'node:path';
import { embeddingName, headName } from '../../architectures/blocks/vocabulary.js';
import { checkSameModel, parseModelConfig } from '../../architectures/config.js';
import type { ModelConfig } from '../../architectures/model-config.js';
import type { DeclaredTensor } from '../../devices/model-graph.js';
import type { Source } from '../../ground/checkpoint/source.js';
import { areEqual, type SourceTensor } from '../../ground/checkpoint/source-tensor.js';
import { checkedWeight, joinedWeight, type ModelWeight, offsetWeight } from '../../ground/checkpoint/weight.js';
import { Refusal } from '../../ground/refusal.js';
import { expectedTensors, underOwnNames } from './expected-tensors.js';

/** A model's tensors, under transformers' names. A tied head is the same object as the embedding. */
export type Weights = ReadonlyMap<string, ModelWeight>;

/** The config to read an update with: the running model's, with the tying of the update's config.json, if it has one. */
export function configOfUpdate(source: Source, running: ModelConfig): ModelConfig {
  if (!source.has('config.json')) return running;
  const file = join(source.name, 'config.json');
  const config = parseModelConfig(source.json('config.json'), file);
  checkSameModel(config, running, file);
  return { ...running, tiedEmbeddings: config.tiedEmbeddings };
}

/** Checks names, shapes, types and sizes now, and each tensor's values when it is read. */
export function openWeights(source: Source, config: ModelConfig): Weights {
  const unread = underOwnNames(source.tensors(), config);
  const embedding = unread.get(embeddingName);
  const head = unread.get(headName);
  // Trainers save a tied matrix under either name, or both. Two that differ are both used, as in transformers.
  const tied = config.tiedEmbeddings && (!embedding || !head || areEqual(embedding, head));
  if (tied && head && !embedding) unread.set(embeddingName, head);
  if (tied) unread.delete(headName);

  const weights = new Map<string, ModelWeight>();
  for (const [name, declared] of expectedTensors(config)) {
    const shared = tied && name === headName;
    weights.set(name, shared ? weightNamed(weights, embeddingName) : take(unread, name, declared, source.name));
  }
  for (const [name, { file }] of unread) {
    // Another head, such as a critic's, changes no logit. Anything more inside the model would.
    if (name.includes('.rotary_emb.') || !/^(model|lm_head)\./.test(name)) continue;
    throw new Refusal(`${file} has the tensor ${name}, which is no part of this model.`);
  }
  return weights;
}

/** Removes the first spelling of which the checkpoint has any piece, so that a second one is left over and refused. */
export function take(
  unread: Map<string, SourceTensor>,
  name: string,
  declared: DeclaredTensor,
  place: string,
): ModelWeight {
  const { shape, spellings = [], offset } = declared;
  const own = [{ name, shape }];
  const spelling = [own, ...spellings].find((pieces) => pieces.some((piece) => unread.has(piece.name))) ?? own;
  const pieces = new Map<string, ModelWeight>();
  for (const piece of spelling) {
    const tensor = unread.get(piece.name);
    if (!tensor) throw new Refusal(`The checkpoint in ${place} lacks the tensor ${piece.name}.`);
    unread.delete(piece.name);
    pieces.set(piece.name, checkedWeight(piece.name, piece.shape, tensor));
  }
  const weight = pieces.get(name) ?? joinedWeight(shape, pieces);
  return offset ? offsetWeight(weight, offset) : weight;
}

export function weightNamed(weights: Weights, name: string): ModelWeight {
  const weight = weights.get(name);
  if (!weight) throw new Error(`No weight is named ${name}.`);
  return weight;
}
