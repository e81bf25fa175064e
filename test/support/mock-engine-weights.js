/** The weights of a mock engine: a hash of each tensor of a real checkpoint, on which every logprob depends. */
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { crc32 } from 'node:zlib';

/** By name, each tensor's `shape` and the `hash` of its bytes, which is NaN if a float32 in it is. */
export function readTensors(folder) {
  const tensors = new Map();
  for (const file of readdirSync(folder).filter((name) => name.endsWith('.safetensors'))) {
    const bytes = readFileSync(join(folder, file));
    const start = 8 + Number(bytes.readBigUInt64LE());
    const { __metadata__, ...header } = JSON.parse(bytes.subarray(8, start));
    for (const [name, { dtype, shape, data_offsets }] of Object.entries(header)) {
      const data = new Uint8Array(bytes.subarray(start + data_offsets[0], start + data_offsets[1]));
      const broken = dtype === 'F32' && new Float32Array(data.buffer).some(Number.isNaN);
      tensors.set(name, { shape: `${shape}`, hash: broken ? Number.NaN : crc32(data) });
    }
  }
  return tensors;
}

const sum = (tensors) => [...tensors.values()].reduce((total, { hash }) => total + hash, 0);

/** One number for a set of weights: 0 for the `base` ones, and NaN for broken ones. */
export const weightsId = (tensors, base) => sum(tensors) - sum(base);

export const weightsOf = (folder, base) => weightsId(readTensors(folder), readTensors(base));

/** Exact in float32. Other weights move it by up to 4. */
export function logprobUnder(weights, id) {
  if (Number.isNaN(weights)) return weights;
  return -id / 128 - (weights && (1 + (crc32(`${weights} ${id}`) % 1024)) / 256);
}
