import { createHash } from 'node:crypto';
import { arithmeticOf, readModelConfig } from '../../architectures/config.js';
import { readModelJson } from '../../ground/hub/model-files.js';
import { Refusal } from '../../ground/refusal.js';

/** What saving a model again changes in its config.json. */
const INCIDENTAL = ['_name_or_path', 'transformers_version', 'use_cache', 'dtype', 'torch_dtype', 'pad_token_id'];

/** Tells two models apart that would compute different things from the same weights. */
export function arithmeticDigest(folder: string): string {
  return createHash('sha256')
    .update(JSON.stringify(settingsOf(folder)))
    .digest('hex');
}

function settingsOf(folder: string): unknown {
  try {
    return arithmeticOf(readModelConfig(folder));
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    // Only another engine runs this model, so any of its settings may matter.
    const config = readModelJson<Record<string, unknown>>(folder, 'config.json');
    return Object.entries(config).filter(([key]) => !INCIDENTAL.includes(key));
  }
}
