// Finds what a write that broke off leaves behind in a file of the full length, on any device and at little cost.
import { widen } from '../../ground/onnx/floats.js';
import { byteLength } from '../../ground/onnx/tensor.js';
import { Refusal } from '../../ground/refusal.js';
import type { ModelWeight, Weights } from './weights.js';

const sampleBytes = 4096;
/** No trained weight comes near this. The squares of larger ones overflow. */
const largest = 2 ** 60;
/** Biases start as zeros, and so do the outputs of layers that are added to a trained model. */
const mayBeZero = /\.bias$|\.(o|down)_proj\./;

function sample(weight: ModelWeight, share: number): Float32Array {
  const size = byteLength(weight);
  const bytes = new Uint8Array(Math.min(sampleBytes, size));
  weight.read(bytes, 4 * Math.floor((share * (size - bytes.length)) / 4));
  return widen(weight.type, bytes);
}

/** A vocabulary may be padded with rows of zeros, but not for a quarter of its length. */
export function checkWritten(weights: Weights): void {
  for (const [name, weight] of weights) {
    const samples = [0, 0.25, 0.5, 0.75, 0.875, 1].map((share) => sample(weight, share));
    const blank = samples.map((values) => values.every((value) => value === 0));
    if (blank.slice(3).every(Boolean) && !(mayBeZero.test(name) && blank.every(Boolean))) {
      throw new Refusal(`${name} ends in zeros, so the checkpoint seems to be only partly written.`);
    }
    if (samples.some((values) => values.some((value) => Math.abs(value) > largest))) {
      throw new Refusal(`${name} holds values so large that the model would overflow.`);
    }
  }
}
