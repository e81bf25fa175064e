// Turns what rows allow, favour and penalize into the inputs of the sampler's mask and edit stages.

import { hostTensor, type Tensor } from '../../ground/onnx/tensor.js';
import type { SampleRow } from './sample-row.js';

/** Whether the mask and edit stages leave the row's logits as the model gave them. */
export function unadjusted({ sampling, restriction, counts, outputLength }: SampleRow): boolean {
  const masked = restriction?.mask || sampling.allowedTokenIds.length > 0 || outputLength < sampling.minTokens;
  return !(masked || restriction?.bias || sampling.logitBias.length > 0 || counts?.size);
}

type Masking = Pick<SampleRow, 'restriction'> & { sampling: { allowedTokenIds: number[] } };

/** The intersection of each row's allowed IDs and constraint mask, or undefined if no row has either. */
export function maskInputs(rows: Masking[], vocabSize: number): Record<string, Tensor> | undefined {
  if (!rows.some((row) => row.restriction?.mask || row.sampling.allowedTokenIds.length > 0)) return undefined;
  const width = Math.ceil(vocabSize / 8);
  const masks = new Uint8Array(rows.length * width);
  for (const [index, { sampling, restriction }] of rows.entries()) {
    const target = masks.subarray(index * width, (index + 1) * width);
    const words = restriction?.mask;
    const permitted = words && new Uint8Array(words.buffer, words.byteOffset, Math.min(words.byteLength, width));
    for (const id of sampling.allowedTokenIds) {
      const bit = (1 << (id & 7)) & (permitted ? (permitted[id >> 3] ?? 0) : 0xff);
      target[id >> 3] = (target[id >> 3] as number) | bit;
    }
    if (sampling.allowedTokenIds.length > 0) continue;
    if (permitted) target.set(permitted);
    else target.fill(0xff);
  }
  return { mask: hostTensor(masks, [rows.length, width]) };
}

/** One entry for each token that a row biases or penalizes, or undefined if there is none. */
export function editInputs(rows: SampleRow[], vocabSize: number): Record<string, Tensor> | undefined {
  const at: number[] = [];
  const bias: number[] = [];
  const repetition: number[] = [];
  const penalty: number[] = [];
  for (const [index, row] of rows.entries()) {
    const { sampling, counts } = row;
    const biases = biasesOf(row);
    const add = (id: number, count: number | undefined) => {
      at.push(index * vocabSize + id);
      bias.push(biases.get(id) ?? 0);
      repetition.push(count === undefined ? 1 : sampling.repetitionPenalty);
      penalty.push(count ? count * sampling.frequencyPenalty + sampling.presencePenalty : 0);
    };
    counts?.forEach((count, id) => void add(id, count));
    for (const id of biases.keys()) if (!counts?.has(id) && id >= 0 && id < vocabSize) add(id, undefined);
  }
  if (at.length === 0) return undefined;
  return {
    at: hostTensor(Int32Array.from(at)),
    bias: hostTensor(Float32Array.from(bias)),
    repetition: hostTensor(Float32Array.from(repetition)),
    penalty: hostTensor(Float32Array.from(penalty)),
  };
}

function biasesOf({ sampling, restriction, outputLength }: SampleRow): Map<number, number> {
  const biases = new Map(restriction?.bias);
  for (const { tokenId = 0, bias = 0 } of sampling.logitBias) biases.set(tokenId, bias + (biases.get(tokenId) ?? 0));
  if (outputLength < sampling.minTokens) for (const id of sampling.stopTokenIds) biases.set(id, -Infinity);
  return biases;
}
