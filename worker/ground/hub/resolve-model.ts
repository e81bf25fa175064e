import { existsSync, statSync } from 'node:fs';
import { join, resolve } from 'node:path';
import { Presets, SingleBar } from 'cli-progress';
import type { Logger } from 'pino';
import { TEXT_FILES } from '../../../tokenizer/model-files.js';
import { FORMATS } from '../checkpoint/safetensors.js';
import { HubCache } from './hub-cache.js';
import type { HubFile, HubRepository } from './hub-repository.js';
import { expandHome, readHubSettings } from './hub-settings.js';
import { ADAPTER_CONFIG, REQUIRED_FILES, readModelJson } from './model-files.js';

export interface ResolveOptions {
  /** A branch, tag or commit. */
  revision?: string;
  /** Set when another engine holds the weights, so that only the configuration and the tokenizer are needed. */
  engine?: string;
  logger?: Logger;
  env?: NodeJS.ProcessEnv;
  /** Where the progress bar goes, instead of standard error. */
  progress?: NodeJS.WritableStream;
}

const MODEL_ID = /^(\w[\w.-]*\/)?\w[\w.-]*$/;
const [SAFETENSORS, TORCH] = FORMATS;
/** How long the Hub has to describe a file when the cache could serve instead. */
const PATIENCE_MS = 3_000;

/** Returns the folder of a model that is given as a folder or as a Hugging Face ID, downloading what is missing. */
export async function resolveModel(model: string, options: ResolveOptions = {}): Promise<string> {
  const path = resolve(expandHome(model));
  const found = statSync(path, { throwIfNoEntry: false });
  if (model && found?.isDirectory()) return path;
  if (found?.isFile()) throw new Error(`The model "${model}" is a file. Name the folder that holds config.json.`);
  if (!MODEL_ID.test(model)) throw new Error(`The model "${model}" is neither a folder nor an ID such as owner/name.`);

  const revision = options.revision || 'main';
  if (revision.includes('..')) throw new Error(`"${revision}" is not a branch, tag or commit.`);
  const settings = readHubSettings(options.env ?? process.env);
  const cache = new HubCache(resolve(settings.cacheFolder), model);
  const commit = await cache.commitOf(revision);
  const cached = commit && (await isUsable(cache.snapshot(commit), options)) ? cache.snapshot(commit) : undefined;
  if (settings.offline) {
    if (cached) return cached;
    throw new Error(`HF_HUB_OFFLINE is set, and ${settings.cacheFolder} holds no whole copy of ${model}@${revision}.`);
  }

  // Its HTTP client takes a while to load, and a folder needs none.
  const hub = await import('./hub-repository.js');
  const repository = new hub.HubRepository(model, settings, cached ? PATIENCE_MS : undefined);
  try {
    const latest = await download(model, revision, repository, cache, options);
    await cache.remember(revision, latest);
    return cache.snapshot(latest);
  } catch (error) {
    if (!cached) throw error;
    options.logger?.warn({ model, commit, reason: (error as Error).message }, 'using the cached model');
    return cached;
  } finally {
    await repository.close();
  }
}

/** The names of the weights' files, chosen as transformers chooses them. The index, if needed, is in `folder`. */
async function weightFiles(folder: string, has: (name: string) => boolean): Promise<string[]> {
  const format = FORMATS.find(({ single, index }) => has(single) || has(index)) ?? SAFETENSORS;
  if (has(format.single) || !has(format.index)) return [format.single];
  const index = readModelJson<{ weight_map?: Record<string, string> }>(folder, format.index);
  return [...new Set(Object.values(index.weight_map ?? {}))];
}

async function isUsable(folder: string, options: ResolveOptions): Promise<boolean> {
  const has = (name: string) => existsSync(join(folder, name));
  const weights = options.engine ? [] : await weightFiles(folder, has).catch(() => [SAFETENSORS.single]);
  return [...REQUIRED_FILES, ...weights].every(has);
}

/** Returns the commit that the revision names. All files come from it, even if the branch moves meanwhile. */
async function download(
  model: string,
  revision: string,
  repository: HubRepository,
  cache: HubCache,
  options: ResolveOptions,
): Promise<string> {
  const config = await repository.find(revision, 'config.json');
  if (!config) throw repository.absent();
  const { commit } = config;
  const findAll = async (names: string[]) =>
    (await Promise.all(names.map((name) => repository.find(commit, name)))).filter((file) => file !== undefined);
  const fetchAll = async (names: string[], found: HubFile[]) => {
    const missing = names.find((name) => !found.some((file) => file.name === name));
    if (missing)
      throw new Error(
        `${model} has no ${missing}. Tokenwire needs tokenizer.json, and safetensors or ${TORCH.single}.`,
      );
    for (const file of found.filter(({ name }) => names.includes(name))) {
      const bar = progressBar(file.name, options.progress);
      const megabytes = (bytes: number) => Math.ceil(bytes / 1e6);
      const open = async () => {
        const body = await repository.open(file);
        if (file.size >= 1e6) bar.start(megabytes(file.size), 0);
        return body;
      };
      await cache.add(file, open, (bytes) => bar.update(megabytes(bytes))).finally(() => bar.stop());
    }
  };
  const files = [config, ...(await findAll([...TEXT_FILES, ADAPTER_CONFIG, SAFETENSORS.index, SAFETENSORS.single]))];
  const safe = files.some(({ name }) => name.startsWith(SAFETENSORS.single));
  if (!safe && !options.engine) files.push(...(await findAll([TORCH.index, TORCH.single])));
  const isSingle = (name: string) => FORMATS.some(({ single }) => single === name);
  const names = files.map(({ name }) => name);
  // Optional files come first, so that a download that is interrupted never leaves a snapshot that looks whole.
  const optional = names.filter((name) => !isSingle(name) && !REQUIRED_FILES.includes(name));
  await fetchAll(optional, files);
  await fetchAll(REQUIRED_FILES, files);
  if (options.engine) return commit;
  const weights = await weightFiles(cache.snapshot(commit), (name) => names.includes(name));
  const outside = weights.find((name) => name.split(/[/\\]/).includes('..'));
  if (outside) throw new Error(`The index of ${model} names ${outside}, which lies outside the model.`);
  await fetchAll(weights, names.some(isSingle) ? files : await findAll(weights));
  return commit;
}

function progressBar(name: string, stream: NodeJS.WritableStream = process.stderr): SingleBar {
  const format = `{bar} {percentage}% {value}/{total} MB ${name}`;
  return new SingleBar({ format, stream, noTTYOutput: true, notTTYSchedule: 5_000, barsize: 24 }, Presets.legacy);
}
