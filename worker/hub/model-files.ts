import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import type { ModelFiles } from '../../tokenizer/model-files.js';

/** What a gateway needs from a model to turn text into token IDs and back. Only tokenizer.json is required. */
export const TEXT_FILES = [
  'tokenizer.json',
  'tokenizer_config.json',
  'special_tokens_map.json',
  'chat_template.jinja',
  'generation_config.json',
];

export const REQUIRED_FILES = ['config.json', 'tokenizer.json'];

/** The text of one of a model's files, without a byte order mark. Undefined if an optional file is absent. */
export async function readModelFile(folder: string, name: string): Promise<string | undefined> {
  try {
    return new TextDecoder().decode(await readFile(join(folder, name)));
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code !== 'ENOENT') throw error;
    if (REQUIRED_FILES.includes(name)) throw new Error(`The model folder ${folder} has no ${name}.`);
    return undefined;
  }
}

export async function readTextFiles(folder: string): Promise<ModelFiles> {
  const files: ModelFiles = {};
  for (const name of TEXT_FILES) {
    const text = await readModelFile(folder, name);
    if (text !== undefined) files[name] = text;
  }
  return files;
}

/** One of a model's JSON files. An optional file that is absent reads as an empty object. */
export async function readModelJson<Shape>(folder: string, name: string): Promise<Shape> {
  const text = await readModelFile(folder, name);
  try {
    return JSON.parse(text ?? '{}');
  } catch (error) {
    throw new Error(`${join(folder, name)} is truncated or is not JSON: ${(error as Error).message}`);
  }
}
