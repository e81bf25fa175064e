// Turns what torch.save wrote into the files that save_pretrained would have written. A kept set is always safetensors,
// so its digest does not depend on how it was saved, and no engine is handed a pickle.
import { createReadStream } from 'node:fs';
import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { setImmediate } from 'node:timers/promises';
import { z } from 'zod';
import { DTYPES } from '../../proto/torch/state-dict.js';
import {
  BadTorchFile,
  isTorchShard,
  TORCH_ADAPTER,
  TORCH_INDEX,
  TORCH_WEIGHTS,
  type TorchTensor,
  torchTensors,
} from '../../proto/torch/torch-file.js';
import { parsePythonJson } from '../../tokenizer/model-files.js';
import type { Contents } from './checkpoints.js';
import { badCheckpoint, unreadable } from './weight-files.js';

const PIECE_BYTES = 1 << 20;
const HEAD = 'lm_head.weight';

const index = z.looseObject({ weight_map: z.record(z.string(), z.string()) });

export const isTorchFile = (name: string) => isTorchShard(name) || name === TORCH_ADAPTER;

export const keptName = (name: string) =>
  isTorchFile(name) || name === TORCH_INDEX ? name.replace('pytorch_', '').replace('.bin', '.safetensors') : name;

interface Saved extends TorchTensor {
  name: string;
  /** The file's name, and its real path. */
  file: string;
  path: string;
}

/** What to keep for these files of the user's `folder`, by name. */
export async function asSafetensors(files: Map<string, string>, folder: string): Promise<Map<string, Contents>> {
  const pickles = [...files].filter(([name]) => isTorchFile(name));
  if (pickles.length === 0) return files;
  const failure = (file: string, error: unknown) =>
    error instanceof BadTorchFile
      ? badCheckpoint(`${join(folder, file)} ${error.message}`)
      : unreadable(join(folder, file), error as Error);
  const json = async (file: string): Promise<Record<string, unknown>> => {
    const bytes = await readFile(files.get(file) as string).catch((error) => Promise.reject(failure(file, error)));
    try {
      return parsePythonJson(new TextDecoder().decode(bytes), join(folder, file));
    } catch (error) {
      throw badCheckpoint((error as Error).message);
    }
  };

  async function* bytesOf({ file, path, offset, bytes, read }: Saved): AsyncGenerator<Buffer> {
    try {
      if (offset !== undefined && bytes > 0) {
        yield* createReadStream(path, { start: offset, end: offset + bytes - 1, highWaterMark: PIECE_BYTES });
        return;
      }
      for (let at = 0; at < bytes; at += PIECE_BYTES) {
        const piece = Buffer.allocUnsafe(Math.min(PIECE_BYTES, bytes - at));
        read(piece, at);
        yield await setImmediate(piece);
      }
    } catch (error) {
      throw failure(file, error);
    }
  }

  let saved = pickles.flatMap(([file, path]) => {
    try {
      return [...torchTensors(path)].map(([name, tensor]): Saved => ({ ...tensor, name, file, path }));
    } catch (error) {
      throw failure(file, error);
    }
  });
  if (files.has(TORCH_WEIGHTS) && pickles.length > 1) {
    const rival = pickles.find(([name]) => name !== TORCH_WEIGHTS)?.[0];
    throw badCheckpoint(`${folder} holds two checkpoints: ${TORCH_WEIGHTS} and ${rival}. Remove the stale one.`);
  }
  const tied = files.has('config.json') && (await json('config.json')).tie_word_embeddings !== false;
  if (tied && (await repeatsEmbedding(saved))) saved = saved.filter(({ name }) => name !== HEAD);

  const kept = new Map<string, Contents>([...files].filter(([name]) => keptName(name) === name));
  for (const [file] of pickles) {
    const own = saved.filter((tensor) => tensor.file === file);
    // A shard may have held the tied head alone.
    if (own.length > 0 || saved.length === 0) kept.set(keptName(file), safetensors(own, bytesOf));
  }
  if (files.has(TORCH_INDEX) && !files.has(TORCH_WEIGHTS)) {
    const { data } = index.safeParse(await json(TORCH_INDEX));
    if (!data) throw badCheckpoint(`${join(folder, TORCH_INDEX)} has no valid weight_map.`);
    const listed = Object.values(data.weight_map);
    const missing = listed.find((file) => !files.has(file));
    if (missing) throw badCheckpoint(`${join(folder, missing)} is missing, or not named as transformers names shards.`);
    const rival = pickles.find(([file]) => !listed.includes(file))?.[0];
    if (rival) throw badCheckpoint(`${folder} holds two checkpoints: its index omits ${rival}. Remove the stale one.`);
    const places = saved.toSorted(byName).map(({ name, file }) => [name, keptName(file)]);
    const text = JSON.stringify({ ...data, weight_map: Object.fromEntries(places) }, null, 2);
    kept.set(keptName(TORCH_INDEX), [Buffer.from(`${text}\n`)]);
  }
  return kept;
}

const byName = (a: Saved, b: Saved) => (a.name < b.name ? -1 : 1);

/** torch.save has a tied matrix under both of its names, even across shards, and safetensors under one. */
async function repeatsEmbedding(saved: Saved[]): Promise<boolean> {
  const head = saved.find(({ name }) => name === HEAD);
  const embedding = saved.find(({ name }) => name.endsWith('model.embed_tokens.weight'));
  if (!head || head.dtype !== embedding?.dtype || `${head.shape}` !== `${embedding.shape}`) return false;
  if (head.path === embedding.path && head.offset !== undefined && head.offset === embedding.offset) return true;
  for (let at = 0; at < head.bytes; at += PIECE_BYTES) {
    const piece = ({ bytes, read }: Saved) => {
      const part = Buffer.allocUnsafe(Math.min(PIECE_BYTES, bytes - at));
      read(part, at);
      return part;
    };
    if (!piece(head).equals(await setImmediate(piece(embedding)))) return false;
  }
  return true;
}

/** Byte for byte as the safetensors library writes them. */
async function* safetensors(tensors: Saved[], bytesOf: (tensor: Saved) => AsyncIterable<Buffer>) {
  const rank = ({ dtype }: Saved) => Object.keys(DTYPES).indexOf(dtype);
  const sorted = tensors.toSorted((a, b) => rank(a) - rank(b) || byName(a, b));
  let end = 0;
  const entries = sorted.map(({ name, dtype, shape, bytes }) => {
    end += bytes;
    return [name, { dtype, shape, data_offsets: [end - bytes, end] }];
  });
  const text = JSON.stringify({ __metadata__: { format: 'pt' }, ...Object.fromEntries(entries) });
  const header = Buffer.alloc(8 + 8 * Math.ceil(Buffer.byteLength(text) / 8), ' ');
  header.writeBigUInt64LE(BigInt(header.length - 8));
  header.write(text, 8);
  yield header;
  for (const tensor of sorted) yield* bytesOf(tensor);
}
