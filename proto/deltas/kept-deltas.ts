// A delta is kept as its trainer wrote it. Applied to a whole kept set it gives another, so no chain is ever replayed.
import { readdir } from 'node:fs/promises';
import { join } from 'node:path';
import { isFileName, type KeptSet } from '../kept-sets.js';

export const SLIME_INDEX = 'model.safetensors.index.json';
export const SKYRL_MANIFEST = 'manifest.json';

export const DELTA_SHELF = 'deltas';
export const deltaSet = (digest: string): KeptSet => ({ shelf: DELTA_SHELF, digest });

export const isShard = (name: string) => name.endsWith('.safetensors') && !name.startsWith('.');

/** What a kept set holds of a folder. A worker needs the index to miss a shard, and the config to notice another model. */
export const isWeightFile = (name: string) => isShard(name) || name === SLIME_INDEX || name === 'config.json';

/** Paths by name. */
export async function filesIn(folder: string, wanted = isFileName): Promise<Map<string, string>> {
  return new Map((await readdir(folder)).filter(wanted).map((name) => [name, join(folder, name)]));
}
