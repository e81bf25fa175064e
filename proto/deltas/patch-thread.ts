// Writes a base with a delta applied, in one pass that also checks each tensor and digests each file.
import { createHash } from 'node:crypto';
import { writeFileSync } from 'node:fs';
import { open } from 'node:fs/promises';
import { join } from 'node:path';
import { createAdler32, createBLAKE3, createXXHash128, type IHasher } from 'hash-wasm';
import { FileDigest, setDigest } from '../kept-sets.js';
import { BadDelta, partsOf, type Span } from './bytes.js';
import { type Algorithm, type Change, type Delta, readDelta } from './formats.js';
import { isShard } from './kept-deltas.js';
import { OpenFiles, type Tensor } from './tensor-files.js';

export interface Job {
  /** Paths by name. */
  base: Map<string, string>;
  delta: Map<string, string>;
  /** An empty folder. */
  into: string;
  /** Must agree with what the delta says of itself. */
  version?: number;
  baseVersion?: number;
}

/** The new set's digest, or what is wrong with the delta, or why a file could not be read or written. */
export type Outcome = { digest: string } | { problem: string } | { code: string };

interface Hash {
  update(bytes: Uint8Array): unknown;
  digest(encoding: 'hex'): string;
}

/** Making one of these takes longer than hashing most tensors. */
function reused(create: () => Promise<IHasher>): () => Promise<Hash> {
  let made: IHasher | undefined;
  return async () => {
    made ??= await create();
    return made.init();
  };
}

const hashes: Record<Algorithm, () => Promise<Hash>> = {
  'xxh3-128': reused(createXXHash128),
  blake3: reused(createBLAKE3),
  adler32: reused(createAdler32),
  sha256: async () => createHash('sha256'),
};

/** The disk works on this much while the next is patched. */
const FLUSH_BYTES = 32 << 20;

export default async function run(job: Job): Promise<Outcome> {
  let base: OpenFiles | undefined;
  let delta: OpenFiles | undefined;
  try {
    base = new OpenFiles(job.base);
    delta = new OpenFiles(job.delta);
    const changes = changesOf(readDelta(delta), base, job);
    const digests = new Map<string, string>();
    for (const [name, file] of base.spans) {
      const tensors = isShard(name) ? base.tensorFile(name).tensors : new Map();
      digests.set(name, await write(join(job.into, name), patchedFile(file, tensors, changes)));
    }
    return { digest: setDigest(digests) };
  } catch (error) {
    if (error instanceof BadDelta) return { problem: error.message };
    const { syscall, code } = error as NodeJS.ErrnoException;
    if (syscall && code) return { code };
    throw error;
  } finally {
    base?.close();
    delta?.close();
  }
}

function changesOf(delta: Delta, base: OpenFiles, job: Job): Map<string, Change> {
  for (const [key, verb] of [
    ['version', 'is'],
    ['baseVersion', 'builds on'],
  ] as const) {
    const [said, expected] = [delta[key], job[key]];
    if (said !== undefined && expected !== undefined && Number(said) !== expected)
      throw new BadDelta(`It ${verb} version ${Number(said)}, not ${expected}.`);
  }
  const shards = [...base.spans.keys()].filter(isShard);
  const known = new Set(shards.flatMap((name) => [...base.tensorFile(name).tensors.keys()]));
  const changes = new Map<string, Change>();
  for (const [name, change] of delta.changes) {
    if (changes.has(name)) throw new BadDelta(`It has ${name} twice.`);
    if (!known.has(name)) throw new BadDelta(`It has ${name}, which its base lacks.`);
    changes.set(name, change);
  }
  return changes;
}

async function* patchedFile(file: Span, tensors: Map<string, Tensor>, changes: Map<string, Change>) {
  let reached = 0;
  const upTo = (offset: number) => partsOf({ ...file, offset: reached, bytes: offset - reached });
  for (const [name, tensor] of tensors) {
    const change = changes.get(name);
    if (!change) continue;
    yield* upTo(tensor.offset);
    yield* patchedTensor(name, tensor, change);
    reached = tensor.offset + tensor.bytes;
  }
  yield* upTo(file.bytes);
}

async function* patchedTensor(name: string, tensor: Tensor, { begin, checksum }: Change) {
  const hash = checksum && (await hashes[checksum.algorithm]());
  try {
    const patcher = begin(tensor);
    for (const part of partsOf(tensor)) {
      patcher.patch(part);
      hash?.update(part);
      yield part;
    }
    patcher.end();
  } catch (error) {
    if (!(error instanceof BadDelta)) throw error;
    throw new BadDelta(`The change to ${name} (${tensor.dtype} [${tensor.shape}]) does not fit: ${error.message}.`);
  }
  if (hash?.digest('hex') === checksum?.hex.toLowerCase()) return;
  throw new BadDelta(`${name} fails its checksum. The delta is damaged, or was made from other weights than its base.`);
}

/** Returns the file's digest. */
async function write(path: string, parts: AsyncIterable<Uint8Array>): Promise<string> {
  const digest = new FileDigest();
  const file = await open(path, 'wx');
  try {
    const flushes: Promise<unknown>[] = [];
    let written = 0;
    for await (const part of parts) {
      writeFileSync(file.fd, part);
      digest.update(part);
      written += part.length;
      if (written < FLUSH_BYTES) continue;
      written = 0;
      // Two at most, since they share the process's few threads for files.
      const failure = await flushes.at(-2);
      if (failure) throw failure;
      flushes.push(file.datasync().catch((error) => error));
    }
    const failure = (await Promise.all(flushes)).find(Boolean);
    if (failure) throw failure;
    await file.sync();
    return digest.hex();
  } finally {
    await file.close();
  }
}
