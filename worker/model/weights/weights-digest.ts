import { createHash } from 'node:crypto';
import { crc32 } from 'node:zlib';
import { embeddingName, headName } from '../../architectures/blocks/vocabulary.js';
import { readModelConfig } from '../../architectures/config.js';
import { openSource } from '../../ground/checkpoint/source.js';
import { areEqual, type SourceTensor } from '../../ground/checkpoint/source-tensor.js';
import { checkedWeight, joinedWeight } from '../../ground/checkpoint/weight.js';
import { byteLength } from '../../ground/onnx/tensor.js';
import { expectedTensors, underOwnNames } from './expected-tensors.js';

const CHUNK_BYTES = 1 << 22;

/**
 * Tells one checkpoint from another, however they are sharded and spelled. It covers every byte, since training may have
 * moved only a few rows. A checksum for each chunk is enough against accidents, and keeps up with the disk.
 */
export function weightsDigest(folder: string): string {
  const hash = createHash('sha256');
  const buffer = Buffer.allocUnsafeSlow(CHUNK_BYTES);
  for (const [name, tensor] of [...inOneSpelling(folder)].sort(([a], [b]) => (a < b ? -1 : 1))) {
    const checksums = [];
    for (let at = 0; at < tensor.bytes; at += CHUNK_BYTES) {
      const chunk = buffer.subarray(0, Math.min(CHUNK_BYTES, tensor.bytes - at));
      tensor.read(chunk, at);
      checksums.push(crc32(chunk));
    }
    hash.update(JSON.stringify([name, tensor.dtype, tensor.shape, checksums]));
  }
  return hash.digest('hex');
}

function inOneSpelling(folder: string): Map<string, SourceTensor> {
  const config = readModelConfig(folder);
  const tensors = underOwnNames(openSource({ folder }).tensors(), config);
  const [embedding, head] = [tensors.get(embeddingName), tensors.get(headName)];
  // torch.save has a tied matrix under both of its names, where safetensors has it under one.
  if (config.tiedEmbeddings && embedding && head?.file.endsWith('.bin') && areEqual(embedding, head)) {
    tensors.delete(headName);
  }
  for (const [name, { shape, spellings = [] }] of expectedTensors(config)) {
    const pieces = spellings.find((spelling) => spelling.every((piece) => tensors.has(piece.name)));
    if (!pieces) continue;
    const stored = pieces.map((piece) => ({ ...piece, tensor: tensors.get(piece.name) as SourceTensor }));
    const joined = joinedWeight(
      shape,
      new Map(stored.map((piece) => [piece.name, checkedWeight(piece.name, piece.shape, piece.tensor)])),
    );
    for (const piece of pieces) tensors.delete(piece.name);
    tensors.set(name, { ...(stored[0]?.tensor as SourceTensor), shape, bytes: byteLength(joined), read: joined.read });
  }
  return tensors;
}
