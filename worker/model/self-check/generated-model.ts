// A small model with random weights, to check a device on.

import { smallMixture } from '../../architectures/architecture.js';
import { architectureOf } from '../../architectures/architectures.js';
import type { ModelConfig } from '../../architectures/model-config.js';
import type { ModelWeight } from '../../ground/checkpoint/weight.js';
import { narrow } from '../../ground/onnx/floats.js';
import type { LowRank } from '../weights/adapter-targets.js';
import type { Weights } from '../weights/base.js';
import { expectedTensors } from '../weights/expected-tensors.js';

const hiddenSize = 64;

/** It keeps of the model that it is `like` what decides which kernels run. */
export function generatedConfig(like: ModelConfig, maxPositions: number): ModelConfig {
  const kvHeads = Math.min(like.kvHeads, 2);
  return {
    ...like,
    vocabSize: 1009,
    hiddenSize,
    intermediateSize: 128,
    layers: 2,
    heads: (like.heads / like.kvHeads) * kvHeads,
    kvHeads,
    maxPositions,
    tiedEmbeddings: false,
    ...architectureOf(like.modelType).miniature(like),
  };
}

/**
 * Where two experts nearly tie, rounding alone would choose, and the logprobs would jump. So a mixture's first channels
 * hold an order of the experts that only the token decides, no layer adds to them, and routers read nothing else.
 */
const routed = smallMixture.experts;
const isRouter = (name: string) => /\.(gate|router)\.weight$/.test(name);
const addsToHidden = (name: string) => /\.(o|out|down)_proj\b/.test(name);

function makeRoutesClear(name: string, values: Float32Array, turn: number): void {
  if (addsToHidden(name)) clearRoutedRows(values, name.includes('.experts.') ? routed : 1);
  if (name.includes('layernorm')) values.fill(1, 0, routed);
  if (isRouter(name)) values.fill(0);
  for (let expert = 0; isRouter(name) && expert < routed; expert++) {
    values[expert * hiddenSize + ((expert + turn) % routed)] = 4;
  }
  for (let start = 0; name.includes('embed_tokens') && start < values.length; start += hiddenSize) {
    const row = values.subarray(start, start + routed);
    const order = [...row.keys()].sort((a, b) => (row[a] as number) - (row[b] as number));
    row.set(order.map((rank) => 0.1 * (rank - routed / 2)));
  }
}

/** `values` are so many matrices, each with a row for every hidden channel. */
function clearRoutedRows(values: Float32Array, matrices: number): void {
  const size = values.length / matrices;
  for (let start = 0; start < values.length; start += size) values.fill(0, start, start + (size / hiddenSize) * routed);
}

/** Norms are near 1, and a recurrent state lasts some tens of tokens. */
function meanAndSpread(name: string, inputs: number): [mean: number, spread: number] {
  if (name.includes('norm')) return [1.2, 0.5];
  return name.endsWith('A_log') ? [-3, 2] : [0, 4 / Math.sqrt(inputs)];
}

/** Stored as bfloat16, so that every precision starts from the same values. */
export function generatedWeights(config: ModelConfig, seed: number): Weights {
  const tensors = [...expectedTensors(config)];
  const mixture = tensors.some(([name]) => isRouter(name));
  const entries = tensors.map(([name, { shape }], index): [string, ModelWeight] => {
    const [mean, spread] = meanAndSpread(name, shape.at(-1) as number);
    const length = shape.reduce((a, b) => a * b);
    const values = uniform(1000 * seed + index, length).map((value) => mean + spread * (value - 0.5));
    if (mixture) makeRoutesClear(name, values, index);
    const stored = narrow('bfloat16', values);
    return [name, { type: 'bfloat16', shape, read: (bytes, at) => bytes.set(stored.subarray(at, at + bytes.length)) }];
  });
  return new Map(entries);
}

/** An adapter on every linear layer but a router, large enough to change the model's mind. */
export function generatedAdapter(config: ModelConfig, seed: number, rank: number): Map<string, LowRank> {
  const tensors = [...expectedTensors(config)];
  const mixture = tensors.some(([name]) => isRouter(name));
  const adapted = tensors.filter(([name, { adaptable, shape }]) => adaptable && shape.length === 2 && !isRouter(name));
  return new Map(
    adapted.map(([name, { shape }], index) => {
      const [outputs = 0, inputs = 0] = shape;
      const matrix = (side: number, rows: number, width: number) =>
        uniform(1000 * seed + 2 * index + side, rows * width).map((value) => (2 * (value - 0.5)) / Math.sqrt(width));
      const b = matrix(1, outputs, rank);
      if (mixture && addsToHidden(name)) clearRoutedRows(b, 1);
      return [name.replace('.weight', ''), { rank, a: matrix(0, rank, inputs), b }];
    }),
  );
}

export function generatedText({ vocabSize }: ModelConfig, seed: number, length: number): number[] {
  return Array.from(uniform(seed, length), (at) => Math.floor(at * vocabSize));
}

/** Numbers from 0 to 1, from a linear congruential generator. */
export function uniform(seed: number, length: number): Float32Array {
  let state = Math.imul(seed, 0x9e3779b9);
  return new Float32Array(length).map(() => {
    state = Math.imul(state, 1664525) + 1013904223;
    return (state >>> 8) / 2 ** 24;
  });
}
