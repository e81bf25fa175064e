// Finds the tensors in a folder of safetensors files: an 8-byte length, a JSON header of that length, then the data.
// A folder without any may have those that torch.save writes.

import { existsSync, readdirSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { z } from 'zod';
import {
  BadTorchFile,
  isTorchShard,
  readFully,
  TORCH_INDEX,
  TORCH_WEIGHTS,
  torchTensors,
} from '../../../proto/torch/torch-file.js';
import { ADAPTER_CONFIG, readModelJson } from '../hub/model-files.js';
import { Refusal } from '../refusal.js';
import type { SourceTensor } from './source-tensor.js';

export interface StoredTensor extends SourceTensor {
  /** Its name in the file. */
  saved: string;
  /** Where its bytes lie in the file, if they lie in order. */
  offset?: number;
}

const size = z.int().nonnegative();
const entries = z.record(
  z.string(),
  z.object({ dtype: z.string(), shape: z.array(size), data_offsets: z.tuple([size, size]) }),
);
const index = z.object({ weight_map: z.record(z.string(), z.string()) });
/** In the order in which transformers prefers them. */
export const FORMATS = [
  {
    single: 'model.safetensors',
    index: 'model.safetensors.index.json',
    isShard: (name: string) => name.endsWith('.safetensors') && !name.startsWith('.'),
  },
  { single: TORCH_WEIGHTS, index: TORCH_INDEX, isShard: isTorchShard },
] as const;
const NUMBERED = /^(pytorch_)?model-\d+-of-\d+\.\w+$/;
/** The format's own limit. */
const largestHeader = 100_000_000;

/** Modules that torch.compile, DDP, FSDP, activation checkpointing, TRL's value head and PEFT put around a model. */
const wrappers =
  /(?<=^|\.)(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module|pretrained_model|base_model\.model)\./g;

/** The name that the tensor has in a causal language model of transformers. */
function plainName(saved: string): string {
  return saved.replace(wrappers, '').replace(/^(?=(embed_tokens|layers|norm)\.)/, 'model.');
}

export const listTensors = (folder: string) => listTensorsIn(folder, listFiles(folder));

export function listTensorsIn(folder: string, files: string[]): Map<string, StoredTensor> {
  const tensors = new Map<string, StoredTensor>();
  for (const file of files) {
    for (const [saved, tensor] of (file.endsWith('.bin') ? readTorchFile : readHeader)(join(folder, file))) {
      const name = plainName(saved);
      const other = tensors.get(name);
      if (other) throw new Refusal(`${name} is in both ${other.file} and ${tensor.file}.`);
      tensors.set(name, tensor);
    }
  }
  return tensors;
}

/** Fills `target` with the bytes of `file` from `offset` on. */
export function readBytes(file: string, offset: number, target: Uint8Array): void {
  if (!readFully(file, offset, target)) throw new Refusal(`${file} is truncated.`);
}

/** Chooses as transformers does. A trainer's bare shards, which transformers would not load, come last. */
function listFiles(folder: string): string[] {
  if (!existsSync(folder)) throw new Refusal(`${folder} does not exist.`);
  const present = readdirSync(folder);
  if (present.includes(ADAPTER_CONFIG))
    throw new Refusal(
      `${folder} has an adapter (${ADAPTER_CONFIG}). Serve its base model, and name it in --lora-modules.`,
    );
  const format = FORMATS.find(({ index, isShard }) => present.includes(index) || present.some(isShard));
  const shards = present.filter((name) => format?.isShard(name)).sort();
  const indexed = format && present.includes(format.index) ? indexedFiles(folder, format.index) : undefined;
  const chosen = format && present.includes(format.single) ? [format.single] : (indexed ?? shards);
  if (chosen.length === 0) {
    throw new Refusal(`${folder} has no model.safetensors or other .safetensors file, and no ${TORCH_WEIGHTS}.`);
  }
  // Saving into a used folder can leave the last step's files beside the new ones, and nothing tells which are which.
  const rival = shards.find((name) => !chosen.includes(name) && (indexed?.includes(name) || NUMBERED.test(name)));
  if (rival) {
    throw new Refusal(
      `${folder} holds two checkpoints, one with ${chosen[0]} and one with ${rival}. Remove the stale one.`,
    );
  }
  return chosen;
}

function indexedFiles(folder: string, name: string): string[] {
  const { data } = index.safeParse(readModelJson(folder, name));
  if (!data) throw new Refusal(`${join(folder, name)} has no valid weight_map.`);
  return [...new Set(Object.values(data.weight_map))];
}

function readTorchFile(file: string): [string, StoredTensor][] {
  if (!existsSync(file)) throw new Refusal(`${file} is missing.`);
  try {
    return [...torchTensors(file)].map(([saved, tensor]) => [saved, { ...tensor, saved, file }]);
  } catch (error) {
    throw error instanceof BadTorchFile ? new Refusal(`${file} ${error.message}`) : error;
  }
}

function readHeader(file: string): [string, StoredTensor][] {
  const fileSize = statSync(file, { throwIfNoEntry: false })?.size;
  if (fileSize === undefined) throw new Refusal(`${file} is missing.`);
  const prefix = Buffer.alloc(8);
  readBytes(file, 0, prefix);
  const length = Number(prefix.readBigUInt64LE());
  if (length > largestHeader) throw new Refusal(`${file} is not a safetensors file. Is it a Git LFS pointer?`);
  const header = Buffer.alloc(length);
  readBytes(file, 8, header);

  return Object.entries(parseHeader(file, header)).map(([name, { dtype, shape, data_offsets }]) => {
    const [start, end] = data_offsets;
    if (8 + length + end > fileSize) {
      throw new Refusal(`${file} is truncated: it has ${fileSize} bytes, and ${name} ends at ${8 + length + end}.`);
    }
    const offset = 8 + length + start;
    const read = (target: Uint8Array, at: number) => readBytes(file, offset + at, target);
    return [name, { saved: name, file, dtype, shape, offset, bytes: end - start, read }];
  });
}

function parseHeader(file: string, header: Buffer) {
  try {
    const { __metadata__, ...tensors } = JSON.parse(header.toString());
    return entries.parse(tensors);
  } catch {
    throw new Refusal(`${file} has no valid safetensors header.`);
  }
}
