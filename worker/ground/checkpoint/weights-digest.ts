import { createHash } from 'node:crypto';
import { crc32 } from 'node:zlib';
import { listTensors, readBytes } from './safetensors.js';

const CHUNK_BYTES = 1 << 22;

/**
 * Tells one checkpoint from another, however they are sharded. It covers every byte, since training may have moved only
 * a few rows. A checksum for each chunk is enough against accidents, and keeps up with the disk.
 */
export function weightsDigest(folder: string): string {
  const hash = createHash('sha256');
  const buffer = Buffer.allocUnsafe(CHUNK_BYTES);
  const tensors = [...listTensors(folder)].sort(([a], [b]) => (a < b ? -1 : 1));
  for (const [name, { file, dtype, shape, offset, bytes }] of tensors) {
    const checksums = [];
    for (let at = 0; at < bytes; at += CHUNK_BYTES) {
      const chunk = buffer.subarray(0, Math.min(CHUNK_BYTES, bytes - at));
      readBytes(file, offset + at, chunk);
      checksums.push(crc32(chunk));
    }
    hash.update(JSON.stringify([name, dtype, shape, checksums]));
  }
  return hash.digest('hex');
}
