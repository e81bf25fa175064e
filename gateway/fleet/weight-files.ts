// Decides which files a weight update or an adapter's load may read.
import { existsSync } from 'node:fs';
import { readdir, realpath, stat } from 'node:fs/promises';
import { basename, dirname, join, resolve, sep } from 'node:path';
import { isShard, isWeightFile } from '../../proto/deltas/kept-deltas.js';
import { isTorchShard, TORCH_ADAPTER, TORCH_INDEX, TORCH_WEIGHTS } from '../../proto/torch/torch-file.js';
import { TEXT_FILES } from '../../tokenizer/model-files.js';
import { ApiError } from '../ground/errors.js';

const isWithin = (root: string, path: string) => join(path, sep).startsWith(join(root, sep));
export const badCheckpoint = (message: string) => new ApiError('invalid', message, null, 'bad_checkpoint');

/** What tools call a shard until it is whole: its name with an ending such as `.tmp`, or as rsync and safetensors hide it. */
const UNFINISHED =
  /(\.safetensors|model[-\w]*\.bin)\.(tmp|temp|part|partial|new|incomplete)\b|^\..*(\.safetensors|model[-\w]*\.bin)\.\w{6}$|^\.tmp\w{6}$/;

/** Real paths: the folder's, and each chosen file's by name and in order. */
export interface Found {
  folder: string;
  files: Map<string, string>;
  /** The files that say how text becomes IDs, and where a sequence ends. They are checked, and not served. */
  texts(): Promise<Map<string, string>>;
}

/** Why the gateway could not read one of the user's files, which is no fault of the server. */
export function unreadable(path: string, { code }: NodeJS.ErrnoException): ApiError {
  if (code === 'ENOENT' || code === 'ESTALE')
    return badCheckpoint(`${path} is a broken link, or was deleted during the update.`);
  const problem = `The gateway, as user ${process.getuid?.()}, cannot read ${path} (${code}).`;
  if (code !== 'EACCES') return badCheckpoint(problem);
  return badCheckpoint(`${problem} safetensors may save files with mode 0600: chmod them, or run both as one user.`);
}

const ADAPTER_CONFIG = 'adapter_config.json';
/** In the order in which PEFT prefers them. */
const ADAPTER_WEIGHTS = ['adapter_model.safetensors', TORCH_ADAPTER];

export function findWeightFiles(folder: string, roots: string[]): Promise<Found> {
  return findFiles(folder, roots, (names) => {
    const adapter = names.find((name) => /^adapter_(model|config)\./.test(name));
    if (adapter) {
      const advice = 'Load it with /v1/load_lora_adapter, merge it into the weights, or remove it.';
      throw badCheckpoint(`${folder} has an adapter (${adapter}), which an update would skip. ${advice}`);
    }
    if (names.some(isShard)) return names.filter(isWeightFile);
    if (!names.some(isTorchShard)) throw badCheckpoint(`${folder} has no .safetensors file, and no ${TORCH_WEIGHTS}.`);
    return names.filter((name) => isTorchShard(name) || name === TORCH_INDEX || name === 'config.json');
  });
}

export function findAdapterFiles(folder: string, roots: string[]): Promise<Found> {
  return findFiles(folder, roots, (names) => {
    const weights = ADAPTER_WEIGHTS.find((name) => names.includes(name));
    if (weights && names.includes(ADAPTER_CONFIG)) return [ADAPTER_CONFIG, weights];
    const missing = names.includes(ADAPTER_CONFIG) ? ADAPTER_WEIGHTS.join(' or ') : ADAPTER_CONFIG;
    throw badCheckpoint(`${folder} has no ${missing}. Save the adapter with PEFT.`);
  });
}

/** Links may not lead out of `roots`. */
export async function findFiles(folder: string, roots: string[], choose: (names: string[]) => string[]) {
  // A root may be created, or a link to it changed, after the gateway has started.
  const realRoots = await Promise.all(roots.map((root) => realpath(root).catch(() => resolve(root))));
  const allowed = (path: string) => realRoots.some((root) => isWithin(root, path));
  const outside = (path: string) => new ApiError('forbidden', `${path} is not under --weights-root.`);

  const real = await realpath(folder).catch((error: NodeJS.ErrnoException) => {
    // Outside the roots, a missing path and a present one get the same answer.
    const path = resolve(folder);
    if (!allowed(path) && !roots.some((root) => isWithin(resolve(root), path))) throw outside(folder);
    throw badCheckpoint(`${folder} does not exist or cannot be read on the gateway (${error.code}).`);
  });
  if (!allowed(real)) throw outside(folder);
  const names = await readdir(real).catch((error: NodeJS.ErrnoException) => {
    throw badCheckpoint(`${folder} is not a folder that the gateway can read (${error.code}).`);
  });

  const unfinished = names.find((name) => UNFINISHED.test(name));
  if (unfinished) {
    throw badCheckpoint(
      `${folder} is still being saved: it has ${unfinished}. If that save has died, remove the file.`,
    );
  }

  // The files of a snapshot in the Hub's cache are links into its repository's blobs.
  const blobs = basename(dirname(real)) === 'snapshots' ? join(real, '../../blobs') : undefined;
  const locate = async (chosen: string[]) => {
    const paths = new Map<string, string>();
    for (const name of chosen.toSorted()) {
      const fail = (error: NodeJS.ErrnoException) => Promise.reject(unreadable(join(folder, name), error));
      const path = await realpath(join(real, name)).catch(fail);
      if (!allowed(path) && dirname(path) !== blobs) throw outside(`What ${join(folder, name)} links to`);
      if (!(await stat(path).catch(fail)).isFile()) throw badCheckpoint(`${join(folder, name)} is not a file.`);
      paths.set(name, path);
    }
    return paths;
  };
  const texts = () => locate([...TEXT_FILES, 'config.json'].filter((name) => existsSync(join(real, name))));
  return { folder: real, files: await locate(choose(names)), texts };
}
