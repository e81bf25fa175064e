// A small model with random weights, to check a device on.

import type { DenseSettings } from '../../architectures/blocks/dense-decoder.js';
import type { ModelConfig } from '../../architectures/model-config.js';
import type { ModelWeight } from '../../ground/checkpoint/weight.js';
import { narrow } from '../../ground/onnx/floats.js';
import type { LowRank } from '../weights/adapter-targets.js';
import type { Weights } from '../weights/base.js';
import { expectedTensors } from '../weights/expected-tensors.js';

/** What decides which kernels run. */
export type Likeness = Pick<
  ModelConfig<Partial<DenseSettings>>,
  'heads' | 'kvHeads' | 'headSize' | 'qkNorm' | 'vocabSize' | 'windows'
>;

/** Qwen3-8B's, but for a window. */
export const usualLikeness: Likeness = {
  heads: 32,
  kvHeads: 8,
  headSize: 128,
  qkNorm: true,
  vocabSize: 151_936,
  windows: [1],
};

export function generatedConfig(like: Likeness, maxPositions: number): ModelConfig<DenseSettings> {
  const { headSize, qkNorm = false } = like;
  const kvHeads = Math.min(like.kvHeads, 2);
  const sizes = { vocabSize: 1009, hiddenSize: 64, intermediateSize: 128, layers: 2, maxPositions };
  const features = { tiedEmbeddings: false, qkvBias: true, outputBias: false, mlpBias: false, qkNorm };
  // The window spans several of a kernel's tiles, and is still so narrow that one position more or less shows.
  const attention = {
    heads: (like.heads / like.kvHeads) * kvHeads,
    kvHeads,
    headSize,
    windows: like.windows && [19, 0],
  };
  return { modelType: 'llama', ...sizes, ...features, ...attention, normEpsilon: 1e-5, ropeTheta: 10_000 };
}

/** Stored as bfloat16, so that every precision starts from the same values. Norms are near 1. */
export function generatedWeights(config: ModelConfig, seed: number): Weights {
  const entries = [...expectedTensors(config)].map(([name, { shape }], index): [string, ModelWeight] => {
    const [mean, spread] = name.includes('norm') ? [1.2, 0.5] : [0, 4 / Math.sqrt(shape.at(-1) as number)];
    const length = shape.reduce((a, b) => a * b);
    const values = uniform(1000 * seed + index, length).map((value) => mean + spread * (value - 0.5));
    const stored = narrow('bfloat16', values);
    return [name, { type: 'bfloat16', shape, read: (bytes, at) => bytes.set(stored.subarray(at, at + bytes.length)) }];
  });
  return new Map(entries);
}

/** An adapter on every projection, large enough to change the model's mind. */
export function generatedAdapter(config: ModelConfig, seed: number, rank: number): Map<string, LowRank> {
  const projections = [...expectedTensors(config)].filter(([, { adaptable }]) => adaptable);
  return new Map(
    projections.map(([name, { shape }], index) => {
      const [outputs = 0, inputs = 0] = shape;
      const matrix = (side: number, rows: number, width: number) =>
        uniform(1000 * seed + 2 * index + side, rows * width).map((value) => (2 * (value - 0.5)) / Math.sqrt(width));
      return [name.replace('.weight', ''), { rank, a: matrix(0, rank, inputs), b: matrix(1, outputs, rank) }];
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
