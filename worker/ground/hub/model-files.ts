import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { withMistralRegex } from '../../../tokenizer/mistral-regex.js';
import {
  jsonFile,
  type ModelFiles,
  parsePythonJson,
  TEXT_FILES,
  withTextConfig,
} from '../../../tokenizer/model-files.js';
import { Refusal } from '../refusal.js';

export const REQUIRED_FILES = ['config.json', 'tokenizer.json'];

/** With this file, transformers puts a PEFT adapter on the weights. */
export const ADAPTER_CONFIG = 'adapter_config.json';

/** The text of one of a model's files, without a byte order mark. Undefined if an optional file is absent. */
function readModelFile(folder: string, name: string): string | undefined {
  try {
    return new TextDecoder('utf-8', { fatal: true }).decode(readFileSync(join(folder, name)));
  } catch (error) {
    const { code, message } = error as NodeJS.ErrnoException;
    if (code !== 'ENOENT') throw new Refusal(`Cannot read ${join(folder, name)} as UTF-8 text: ${message}`);
    if (REQUIRED_FILES.includes(name)) throw new Refusal(`The model folder ${folder} has no ${name}.`);
    return undefined;
  }
}

export function readTextFiles(folder: string): ModelFiles {
  const files: ModelFiles = {};
  for (const name of TEXT_FILES) {
    // A file that has no effect must not change the fingerprint.
    if (name === 'added_tokens.json' && jsonFile(files, 'tokenizer_config.json').added_tokens_decoder) continue;
    const text = readModelFile(folder, name);
    if (text !== undefined) files[name] = text;
  }
  return withMistralRegex(files, () =>
    existsSync(join(folder, 'config.json')) ? readModelJson(folder, 'config.json') : undefined,
  );
}

/** config.json, with its language model's settings at the top. */
export function readTextConfig<Shape extends object>(folder: string): Shape {
  return withTextConfig(readModelJson<Shape>(folder, 'config.json'));
}

/** One of a model's JSON files. An optional file that is absent reads as an empty object. */
export function readModelJson<Shape>(folder: string, name: string): Shape {
  const text = readModelFile(folder, name);
  try {
    return parsePythonJson(text ?? '{}', join(folder, name));
  } catch (error) {
    throw new Refusal((error as Error).message);
  }
}
