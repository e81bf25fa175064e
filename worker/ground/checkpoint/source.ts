// Where a set of weights comes from. What checks and packs them sees only this.
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { readModelJson } from '../hub/model-files.js';
import { listTensors, listTensorsIn } from './safetensors.js';
import type { SourceTensor } from './source-tensor.js';

export interface Source {
  /** For messages. */
  readonly name: string;
  has(file: string): boolean;
  json(file: string): Record<string, unknown>;
  /** The tensors of one file, or else those of the model, under transformers' names. */
  tensors(file?: string): Map<string, SourceTensor>;
}

/** A source as plain data, which can be sent to the thread that reads it. */
export interface SourceAddress {
  folder: string;
}

export function openSource({ folder }: SourceAddress): Source {
  return {
    name: folder,
    has: (file) => existsSync(join(folder, file)),
    json: (file) => readModelJson(folder, file),
    tensors: (file) => (file ? listTensorsIn(folder, [file]) : listTensors(folder)),
  };
}
