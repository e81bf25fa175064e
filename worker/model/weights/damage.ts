// Finds what a write that broke off leaves behind in a file of the full length, on any device and at little cost.

import type { DeclaredTensor } from '../../devices/model-graph.js';
import type { ModelWeight } from '../../ground/checkpoint/weight.js';
import { widen } from '../../ground/onnx/floats.js';
import { byteLength } from '../../ground/onnx/tensor.js';
import { Refusal } from '../../ground/refusal.js';
import type { Weights } from './base.js';

const sampleBytes = 4096;
/** No trained weight comes near this. The squares of larger ones overflow. */
export const largest = 2 ** 60;

function sample(weight: ModelWeight, share: number): Float32Array {
  const size = byteLength(weight);
  const bytes = new Uint8Array(Math.min(sampleBytes, size));
  weight.read(bytes, 4 * Math.floor((share * (size - bytes.length)) / 4));
  return widen(weight.type, bytes);
}

export function checkWritten(weights: Weights, declared: ReadonlyMap<string, DeclaredTensor>): void {
  for (const [name, weight] of weights) {
    for (const [stored, piece] of weight.pieces ?? [[name, weight]])
      check(stored, piece, declared.get(name)?.mayBeZero);
  }
}

/** A vocabulary may be padded with rows of zeros, but not for a quarter of its length. */
function check(name: string, weight: ModelWeight, mayBeZero = false): void {
  const samples = [0, 0.25, 0.5, 0.75, 0.875, 1].map((share) => sample(weight, share));
  const blank = samples.map((values) => values.every((value) => value === 0));
  if (blank.slice(3).every(Boolean) && !(mayBeZero && blank.every(Boolean))) {
    throw new Refusal(`${name} ends in zeros, so the checkpoint seems to be only partly written.`);
  }
  if (samples.some((values) => values.some((value) => Math.abs(value) > largest))) {
    throw new Refusal(`${name} holds values so large that the model would overflow.`);
  }
}
