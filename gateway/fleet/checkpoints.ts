// The folder of kept checkpoints, which other gateways and workers may share. <digest>/ appears and disappears by
// a rename, so it is whole or absent. An update claims the folder that it means to commit by rewriting its manifest,
// and a folder is removed only if its manifest has not changed since the decision to remove it.
import { createHash, randomUUID, subtle } from 'node:crypto';
import { mkdirSync, rmdirSync } from 'node:fs';
import { copyFile, link, mkdir, open, readdir, readFile, rename, rm, stat, writeFile } from 'node:fs/promises';
import { join, resolve } from 'node:path';
import { CHUNK_BYTES, FileDigest, MANIFEST, type Piece, setDigest, writeSet } from '../../proto/kept-sets.js';
import { ApiError } from '../ground/errors.js';
import { unreadable } from './weight-files.js';

export const KEEP_CHECKPOINTS = 2;

const FORMAT = 1;
const SCRATCH_PREFIX = '.tokenwire-';
/** After this long, a scratch folder belongs to a gateway that died. */
const SCRATCH_MS = 3_600_000;
const COMMIT_MS = 60_000;

export interface Checkpoint {
  digest: string;
  /** The manifest as it was written or read. */
  manifest: string;
}

/** `created` is false if it was kept already. */
export type Taken = Checkpoint & { created: boolean };

/** A file to copy, or its bytes. */
export type Contents = string | Iterable<Uint8Array> | AsyncIterable<Uint8Array>;

/** Where a checkpoint was copied from, and the state of each file there. */
export interface Source {
  folder: string;
  files: Record<string, { mtimeMs: number; digest: string }>;
}

const newManifest = (source?: Source) => JSON.stringify({ format: FORMAT, claim: randomUUID(), source });
const hasCode = (error: unknown, ...codes: string[]) => codes.includes((error as NodeJS.ErrnoException).code ?? '');

export class Checkpoints {
  constructor(
    private readonly folder: string,
    private readonly count = KEEP_CHECKPOINTS,
  ) {}

  /**
   * Copies the files of the user's `source`, given by name. `verify` gets their digests, and may refuse the copy
   * before anyone sees it.
   */
  keep(
    files: Map<string, Contents>,
    source: string,
    verify?: (digests: Map<string, string>) => Promise<Source>,
  ): Promise<Taken> {
    return this.create(source, async (scratch) => {
      const digests = new Map<string, string>();
      for (const [name, from] of files) {
        const to = join(scratch, name);
        const written =
          typeof from === 'string' ? copyAndDigest(from, to, join(source, name)) : writeAndDigest(from, to);
        digests.set(name, await written);
      }
      return { digest: setDigest(digests), source: await verify?.(digests) };
    });
  }

  /** Keeps files of this gateway's own, which nothing will write to, without reading them again. */
  adopt(files: Map<string, { path: string; digest: string }>, source: string): Promise<Taken> {
    return this.create(source, async (scratch) => {
      // Some volumes have no hard links.
      for (const [name, { path }] of files)
        await link(path, join(scratch, name)).catch(() => copyFile(path, join(scratch, name)));
      return { digest: setDigest(new Map([...files].map(([name, { digest }]) => [name, digest]))) };
    });
  }

  /** Keeps another process's copy of a checkpoint. */
  receive(digest: string, pieces: AsyncIterable<Piece>): Promise<Taken> {
    return this.create(`Checkpoint ${digest}`, (scratch) => writeSet(scratch, pieces, digest).then(() => ({ digest })));
  }

  /** Why no copy could be made, if that can be told before one is tried. */
  problem(): string | undefined {
    try {
      const scratch = this.scratchPath();
      mkdirSync(scratch, { recursive: true });
      rmdirSync(scratch);
      return undefined;
    } catch (error) {
      return this.unwritable(error);
    }
  }

  /** A worker's complaint about a copy, in terms of the user's folder. The worker may mount the copy anywhere. */
  blame(error: unknown, { digest }: Checkpoint, source: string): unknown {
    // These are about the copy itself.
    if (!(error instanceof ApiError) || /--checkpoint-dir|EACCES/.test(error.message)) return error;
    const message = error.message
      .replaceAll(resolve(this.folder, digest), `/${digest}`)
      .replace(new RegExp(`(/\\S*)?/${digest}`, 'g'), () => source);
    return new ApiError(error.kind, message, error.param, error.code);
  }

  /** Makes a kept checkpoint the newest, which no removal under way will take. Rejects if it is gone. */
  async claim({ digest, manifest }: Checkpoint): Promise<void> {
    await writeFile(join(this.folder, digest, MANIFEST), newManifest(JSON.parse(manifest).source)).catch((error) => {
      if (!hasCode(error, 'ENOENT')) throw error;
      throw new ApiError('conflict', 'Another weight update ran at the same time and removed this one. Try again.');
    });
  }

  /** Removes a checkpoint unless it has been claimed since. */
  async remove({ digest, manifest }: Checkpoint): Promise<void> {
    const path = join(this.folder, digest);
    const scratch = this.scratchPath();
    const unclaimed = async (folder: string) => (await readFile(join(folder, MANIFEST), 'utf8')) === manifest;
    try {
      if (!(await unclaimed(path))) return;
      await rename(path, scratch);
      if (await unclaimed(scratch)) await rm(scratch, { recursive: true, force: true });
      else await rename(scratch, path);
    } catch (error) {
      // Another gateway has removed it first.
      if (!hasCode(error, 'ENOENT')) throw error;
    }
  }

  /** Thins out what is older than the serving checkpoint, and not `held` by a snapshot. A newer one may be about to be committed elsewhere. */
  prune(serving: string, held: string[] = []): Promise<void> {
    return this.sweep((kept) => {
      const servedAt = kept.find(({ digest }) => digest === serving)?.claimedAt ?? 0;
      return kept
        .filter(({ digest, claimedAt }) => claimedAt < servedAt && !held.includes(digest))
        .slice(this.count - 1);
    });
  }

  /** Removes all but these, and those that were claimed so lately that they may be about to be committed. */
  pruneUnused(used: string[]): Promise<void> {
    return this.sweep((kept) =>
      kept.filter(({ digest, claimedAt }) => !used.includes(digest) && Date.now() - claimedAt > COMMIT_MS),
    );
  }

  /** Those of the kept checkpoints that have one on record. */
  async sources(): Promise<Source[]> {
    return (await this.list()).flatMap(({ manifest }) => JSON.parse(manifest).source ?? []);
  }

  /** Keeps what `fill` writes into an empty folder, under the digest that it gives. */
  async create(name: string, fill: (scratch: string) => Promise<{ digest: string; source?: Source }>): Promise<Taken> {
    const scratch = this.scratchPath();
    try {
      await mkdir(scratch, { recursive: true });
      const { digest, source } = await fill(scratch);
      const manifest = newManifest(source);
      await writeFile(join(scratch, MANIFEST), manifest);
      try {
        await rename(scratch, join(this.folder, digest));
        return { digest, manifest, created: true };
      } catch (error) {
        if (!hasCode(error, 'ENOTEMPTY', 'EEXIST')) throw error;
        await this.claim({ digest, manifest });
        return { digest, manifest, created: false };
      }
    } catch (error) {
      if (error instanceof ApiError) throw error;
      throw new ApiError('internal', `${name} could not be copied. ${this.unwritable(error)}`);
    } finally {
      // Its failure must not hide the cause. A later sweep tries again.
      await rm(scratch, { recursive: true, force: true }).catch(() => {});
    }
  }

  /** The newest first. */
  private async list(): Promise<(Checkpoint & { claimedAt: number })[]> {
    const digests = (await readdir(this.folder)).filter((name) => /^[0-9a-f]{64}$/.test(name));
    const found = await Promise.all(digests.map((digest) => this.read(digest)));
    return found.flatMap((checkpoint) => checkpoint ?? []).sort((a, b) => b.claimedAt - a.claimedAt);
  }

  /** `choose` gets the newest first. */
  private async sweep(choose: (kept: (Checkpoint & { claimedAt: number })[]) => Checkpoint[]): Promise<void> {
    for (const checkpoint of choose(await this.list())) await this.remove(checkpoint);

    const names = await readdir(this.folder);
    for (const name of names.filter((name) => name.startsWith(SCRATCH_PREFIX))) {
      const age = Date.now() - Number.parseInt(name.slice(SCRATCH_PREFIX.length), 10);
      if (age > SCRATCH_MS) await rm(join(this.folder, name), { recursive: true, force: true });
    }
  }

  /** Undefined for a folder that is not in this format, and so is not ours to remove. */
  private async read(digest: string): Promise<(Checkpoint & { claimedAt: number }) | undefined> {
    const file = join(this.folder, digest, MANIFEST);
    try {
      const manifest = await readFile(file, 'utf8');
      if (JSON.parse(manifest).format !== FORMAT) return undefined;
      return { digest, manifest, claimedAt: (await stat(file)).mtimeMs };
    } catch {
      return undefined;
    }
  }

  private unwritable(error: unknown): string {
    const user = `user ${process.getuid?.()} in groups ${process.getgroups?.().join(', ')}`;
    const { code, message } = error as NodeJS.ErrnoException;
    return `The gateway, as ${user}, cannot write to --checkpoint-dir ${this.folder} (${code ?? message}).`;
  }

  private scratchPath(): string {
    return join(this.folder, `${SCRATCH_PREFIX}${Date.now()}-${randomUUID()}`);
  }
}

async function writeAndDigest(pieces: Exclude<Contents, string>, to: string): Promise<string> {
  const digest = new FileDigest();
  const digested = async function* () {
    for await (const piece of pieces) {
      digest.update(piece);
      yield piece;
    }
  };
  await writeFile(to, digested(), { flush: true });
  return digest.hex();
}

/** Digests the very bytes that it writes. Web Crypto does that off the event loop, which is busy with streams. */
async function copyAndDigest(from: string, to: string, shownAs: string): Promise<string> {
  const fail = (error: unknown) => Promise.reject(unreadable(shownAs, error as Error));
  const source = await open(from).catch(fail);
  try {
    const hash = createHash('sha256');
    const chunks = async function* () {
      for await (const chunk of source.createReadStream({ highWaterMark: CHUNK_BYTES, autoClose: false })) {
        const digest = subtle.digest('SHA-256', chunk);
        yield chunk;
        hash.update(Buffer.from(await digest));
      }
    };
    await writeFile(to, chunks(), { flush: true }).catch((error) => {
      if (error.syscall === 'read') return fail(error);
      throw error;
    });
    return hash.digest('hex');
  } finally {
    await source.close();
  }
}
