import { existsSync, statSync } from 'node:fs';
import { join, resolve } from 'node:path';
import { Presets, SingleBar } from 'cli-progress';
import type { Logger } from 'pino';
import { HubCache } from './hub-cache.js';
import type { HubFile, HubRepository } from './hub-repository.js';
import { expandHome, readHubSettings } from './hub-settings.js';
import { ADAPTER_CONFIG, REQUIRED_FILES, readModelJson, TEXT_FILES } from './model-files.js';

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
const WEIGHTS = 'model.safetensors';
const INDEX = 'model.safetensors.index.json';
/** How long the Hub has to list a model when the cache could serve instead. */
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
  const repository = new hub.HubRepository(model, settings);
  try {
    const listing = await repository.list(revision, cached ? AbortSignal.timeout(PATIENCE_MS) : undefined);
    await download(model, listing, repository, cache, options);
    await cache.remember(revision, listing.commit);
    return cache.snapshot(listing.commit);
  } catch (error) {
    if (!cached) throw error;
    options.logger?.warn({ model, commit, reason: (error as Error).message }, 'using the cached model');
    return cached;
  } finally {
    await repository.close();
  }
}

/** The names of the safetensors files, chosen as transformers chooses them. The index, if needed, is in `folder`. */
async function weightFiles(folder: string, has: (name: string) => boolean): Promise<string[]> {
  if (has(WEIGHTS) || !has(INDEX)) return [WEIGHTS];
  const index = readModelJson<{ weight_map?: Record<string, string> }>(folder, INDEX);
  return [...new Set(Object.values(index.weight_map ?? {}))];
}

async function isUsable(folder: string, options: ResolveOptions): Promise<boolean> {
  const has = (name: string) => existsSync(join(folder, name));
  const weights = options.engine ? [] : await weightFiles(folder, has).catch(() => [WEIGHTS]);
  return [...REQUIRED_FILES, ...weights].every(has);
}

async function download(
  model: string,
  { commit, files }: { commit: string; files: HubFile[] },
  repository: HubRepository,
  cache: HubCache,
  options: ResolveOptions,
): Promise<void> {
  const has = (name: string) => files.some((file) => file.name === name);
  const fetchAll = async (names: string[]) => {
    const missing = names.find((name) => !has(name));
    if (missing) throw new Error(`${model} has no ${missing}. Tokenwire needs safetensors weights and tokenizer.json.`);
    for (const file of files.filter(({ name }) => names.includes(name))) {
      const bar = progressBar(file.name, options.progress);
      const megabytes = (bytes: number) => Math.ceil(bytes / 1e6);
      const open = async () => {
        const body = await repository.open(commit, file.name);
        if (file.size >= 1e6) bar.start(megabytes(file.size), 0);
        return body;
      };
      await cache.add(commit, file, open, (bytes) => bar.update(megabytes(bytes))).finally(() => bar.stop());
    }
  };
  // Optional files come first, so that a download that is interrupted never leaves a snapshot that looks whole.
  await fetchAll([...TEXT_FILES, ADAPTER_CONFIG, INDEX].filter((name) => has(name) && !REQUIRED_FILES.includes(name)));
  await fetchAll(REQUIRED_FILES);
  if (!options.engine) await fetchAll(await weightFiles(cache.snapshot(commit), has));
}

function progressBar(name: string, stream: NodeJS.WritableStream = process.stderr): SingleBar {
  const format = `{bar} {percentage}% {value}/{total} MB ${name}`;
  return new SingleBar({ format, stream, noTTYOutput: true, notTTYSchedule: 5_000, barsize: 24 }, Presets.legacy);
}
