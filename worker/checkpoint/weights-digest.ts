import { createHash } from 'node:crypto';
import { arithmeticOf, readModelConfig } from './config.js';
import { listTensors, readPart } from './safetensors.js';

const samplesPerTensor = 4;
const sampleBytes = 16_384;

/**
 * Tells one checkpoint from another, however they are sharded. Training changes a tensor all over, so samples of each
 * are enough, and the cost does not grow with the tensors' size.
 */
export function weightsDigest(folder: string): string {
  const hash = createHash('sha256').update(JSON.stringify(arithmeticOf(readModelConfig(folder))));
  const tensors = [...listTensors(folder)].sort(([a], [b]) => (a < b ? -1 : 1));
  for (const [name, tensor] of tensors) {
    hash.update(JSON.stringify([name, tensor.dtype, tensor.shape]));
    const stride = Math.max(Math.ceil(tensor.bytes / samplesPerTensor), sampleBytes);
    for (let at = 0; at < tensor.bytes; at += stride) hash.update(readPart(tensor, at, sampleBytes));
  }
  return hash.digest('hex');
}
