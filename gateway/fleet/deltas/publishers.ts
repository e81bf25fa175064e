// Where trainers that publish deltas in a folder put each version.
import { readFile, stat } from 'node:fs/promises';
import { join } from 'node:path';
import { z } from 'zod';
import { isShard, SKYRL_MANIFEST, SLIME_INDEX } from '../../../proto/deltas/kept-deltas.js';
import { findFiles, unreadable } from '../weight-files.js';
import { badDelta, type DeltaFiles } from './patching.js';

export const publisher = z.enum(['slime', 'skyrl', 'vllm']);
export type Publisher = z.infer<typeof publisher>;

const LARGEST_INDEX = 100_000_000;
const deltaIndex = z.object({ metadata: z.object({ delta_encoding: z.string() }) });

const padded = (version: number, length: number) => String(version).padStart(length, '0');
export const slimeFolder = (folder: string, version: number) => join(folder, `weight_v${padded(version, 6)}`);
export const skyrlFolder = (folder: string, version: number) => join(folder, `delta-${padded(version, 8)}`);

export async function findDelta(by: Publisher, folder: string, version: number, roots: string[]): Promise<DeltaFiles> {
  const [name, main] = {
    slime: [slimeFolder(folder, version), SLIME_INDEX] as const,
    skyrl: [skyrlFolder(folder, version), SKYRL_MANIFEST] as const,
    vllm: [folder, `patch-${padded(version, 12)}.safetensors`] as const,
  }[by];
  const { files } = await findFiles(name, roots, (names) => {
    if (!names.includes(main)) throw badDelta(`${name} has no ${main}.`);
    return by === 'vllm' ? [main] : [main, ...names.filter(isShard)];
  });
  return { name, files, version, baseVersion: version - 1 };
}

/** slime and Miles may publish a whole checkpoint as any version. */
export async function isWhole(folder: string, roots: string[]): Promise<boolean> {
  const { files } = await findFiles(folder, roots, (names) => names.filter((name) => name === SLIME_INDEX));
  const path = files.get(SLIME_INDEX);
  if (!path) return true;
  const shown = join(folder, SLIME_INDEX);
  const fail = (error: Error) => Promise.reject(unreadable(shown, error));
  if ((await stat(path).catch(fail)).size > LARGEST_INDEX) throw badDelta(`${shown} exceeds ${LARGEST_INDEX} bytes.`);
  const text = new TextDecoder().decode(await readFile(path).catch(fail));
  try {
    return !deltaIndex.safeParse(JSON.parse(text)).success;
  } catch {
    throw badDelta(`${shown} is cut off, or is not JSON.`);
  }
}
