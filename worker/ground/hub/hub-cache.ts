import { createHash, randomUUID } from 'node:crypto';
import { constants, createWriteStream, existsSync, statSync } from 'node:fs';
import { access, mkdir, readdir, readFile, rename, rm, symlink, writeFile } from 'node:fs/promises';
import { dirname, join, relative } from 'node:path';
import type { Readable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { lock } from 'proper-lockfile';
import type { HubFile } from './hub-repository.js';
import { COMMIT } from './hub-settings.js';

/** A partial download that has not grown for this long belongs to a process that was killed. */
const ABANDONED_MS = 15 * 60_000;

const HASH = /^([0-9a-f]{40}|[0-9a-f]{64})$/;

const stat = (path: string) => statSync(path, { throwIfNoEntry: false });

/** Makes `path` appear whole or not at all, also to Python, which knows nothing of our locks. */
async function publish(path: string, create: (temporary: string) => Promise<void>): Promise<void> {
  const temporary = `${path}.${randomUUID()}.incomplete`;
  await mkdir(dirname(path), { recursive: true });
  try {
    await create(temporary);
    await rename(temporary, path);
  } finally {
    await rm(temporary, { force: true });
  }
}

/** Takes turns with other processes, so that a fleet on one volume downloads a file once. A dead one's lock goes stale. */
async function inTurn(path: string, task: () => Promise<void>): Promise<void> {
  await mkdir(dirname(path), { recursive: true });
  // The wait below would never end for a folder that we may not write.
  await access(dirname(path), constants.W_OK);
  const retries = { forever: true, minTimeout: 20, maxTimeout: 1000 };
  // Losing the lock costs only a second download.
  const release = await lock(path, { realpath: false, retries, stale: 30_000, onCompromised() {} });
  await task().finally(() => release().catch(() => {}));
}

/**
 * One model's part of the cache that is shared with Python's huggingface_hub: `refs/<revision>` holds a commit,
 * and `snapshots/<commit>/<name>` links to `blobs/<hash>`.
 */
export class HubCache {
  private readonly root: string;

  constructor(cacheFolder: string, id: string) {
    this.root = join(cacheFolder, `models--${id.replace('/', '--')}`);
  }

  snapshot(commit: string): string {
    return join(this.root, 'snapshots', commit);
  }

  /** The commit that a revision named when it was last downloaded. */
  async commitOf(revision: string): Promise<string | undefined> {
    if (COMMIT.test(revision)) return revision;
    const ref = join(this.root, 'refs', revision);
    return existsSync(ref) ? (await readFile(ref, 'utf8')).trim() : undefined;
  }

  async remember(revision: string, commit: string): Promise<void> {
    if ((await this.commitOf(revision)) === commit) return;
    await publish(join(this.root, 'refs', revision), (temporary) => writeFile(temporary, commit));
  }

  /** Puts a file into a snapshot. `download` is called only if the cache lacks its bytes, or has too few of them. */
  async add(file: HubFile, download: () => Promise<Readable>, advance: (bytes: number) => void) {
    const link = join(this.snapshot(file.commit), file.name);
    if (stat(link)?.size === file.size) return;
    // Any other ETag may be the same for two files, and is no safe file name.
    const key = HASH.test(file.etag) ? file.etag : createHash('sha256').update(JSON.stringify(file)).digest('hex');
    const blob = join(this.root, 'blobs', key);
    const whole = () => stat(blob)?.size === file.size;
    if (!whole()) {
      await inTurn(blob, async () => {
        if (whole()) return;
        await this.removeAbandoned();
        await publish(blob, async (temporary) => save(await download(), temporary, file, advance));
      });
    }
    await publish(link, (temporary) => symlink(relative(dirname(link), blob), temporary));
  }

  private async removeAbandoned(): Promise<void> {
    for (const name of await readdir(join(this.root, 'blobs'))) {
      const path = join(this.root, 'blobs', name);
      const idle = Date.now() - (stat(path)?.mtimeMs ?? 0);
      if (/\.[0-9a-f-]{36}\.incomplete$/.test(name) && idle > ABANDONED_MS) await rm(path, { force: true });
    }
  }
}

async function save(body: Readable, path: string, file: HubFile, advance: (bytes: number) => void): Promise<void> {
  // Forty digits are git's ID of the file, or on some mirrors its plain SHA-1.
  const hashes =
    file.etag.length === 64
      ? [createHash('sha256')]
      : [createHash('sha1').update(`blob ${file.size}\0`), createHash('sha1')];
  let received = 0;
  async function* count(chunks: AsyncIterable<Buffer>) {
    for await (const chunk of chunks) {
      for (const hash of hashes) hash.update(chunk);
      received += chunk.length;
      advance(received);
      yield chunk;
    }
  }
  const cause = await pipeline(body, count, createWriteStream(path)).catch((error: Error) => error);
  if (cause || received < file.size) {
    const reason = cause ? ` (${cause.message})` : '';
    throw new Error(`The download of ${file.name} was truncated at ${received} of ${file.size} bytes${reason}.`);
  }
  if (HASH.test(file.etag) && !hashes.some((hash) => hash.digest('hex') === file.etag))
    throw new Error(`The download of ${file.name} does not match its checksum.`);
}
