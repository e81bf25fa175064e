// One upload: files that stream into a folder of their own, until a commit makes a kept set of them.
import { createHash, randomUUID } from 'node:crypto';
import { createWriteStream } from 'node:fs';
import { rename, rm, statfs } from 'node:fs/promises';
import { join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { FileDigest, isFileName } from '../../proto/kept-sets.js';
import { ApiError, invalid } from '../ground/errors.js';
import { limits } from '../ground/limits.js';
import { badCheckpoint } from './weight-files.js';

const FILE_NAME = /^\w[\w.+-]{0,199}$/;
/** A gateway or a worker reads these whole. */
const TEXT = /\.(json|jinja|txt)$/;
const WRITE_BUFFER_BYTES = 1 << 20;

export interface UploadedFile {
  bytes: number;
  sha256: string;
  /** As a kept set has it. */
  digest: string;
}

export interface IncomingFile {
  name: string;
  sha256: string;
  /** If the client has said. */
  bytes?: number;
  chunks: AsyncIterable<Buffer>;
}

const diskFull = () =>
  new ApiError('storeFull', "The disk of the gateway's --checkpoint-dir has no room for the file.");

export class Upload {
  readonly files = new Map<string, UploadedFile>();
  /** Files that began and have yet to arrive whole. */
  private readonly unfinished = new Set<string>();
  private readonly ending = new AbortController();
  private receiving = 0;
  /** Of the files, and of those that are coming. */
  private bytes = 0;
  private committing: Promise<object> | undefined;
  private lastUsed = performance.now();
  private done = false;

  constructor(
    readonly id: string,
    readonly folder: string,
    private readonly mostBytes: number,
    /** The adapter's name, unless these are the model's weights. */
    readonly adapter?: string,
  ) {}

  /** For messages. */
  get name(): string {
    return `upload-${this.id}`;
  }

  get committed(): boolean {
    return this.done;
  }

  get idleMs(): number {
    return this.receiving > 0 || (this.committing && !this.done) ? 0 : performance.now() - this.lastUsed;
  }

  /** Takes a file whole or not at all. Sending one again is harmless. */
  async put(incoming: IncomingFile): Promise<UploadedFile> {
    const { name } = incoming;
    this.admit(incoming);
    if (!this.files.has(name)) this.unfinished.add(name);
    this.receiving++;
    const part = join(this.folder, `.${randomUUID()}`);
    let counted = 0;
    const reach = (bytes: number) => {
      if (TEXT.test(name) && bytes > limits.bodyBytes)
        throw new ApiError('tooLarge', `${name} exceeds ${limits.bodyBytes} bytes.`);
      if (bytes <= counted) return;
      this.bytes += bytes - counted;
      counted = bytes;
      // A file that comes again is not counted twice.
      if (this.bytes - (this.files.get(name)?.bytes ?? 0) > this.mostBytes)
        throw new ApiError('tooLarge', `The upload exceeds ${this.mostBytes} bytes (--max-upload-gib).`);
    };
    try {
      reach(incoming.bytes ?? 0);
      const { bavail, bsize, blocks } = await statfs(this.folder);
      // Some file systems give no size.
      if (blocks > 0 && counted > bavail * bsize) throw diskFull();
      const file = await this.write(part, incoming, reach);
      this.expectNoOther(incoming);
      if (this.files.has(name)) return file;
      this.files.set(name, file);
      await rename(part, join(this.folder, name)).catch((error) => {
        this.files.delete(name);
        throw error;
      });
      this.unfinished.delete(name);
      counted = 0;
      return file;
    } catch (error) {
      if (this.ending.signal.aborted)
        throw new ApiError('notFound', 'The upload was deleted.', null, 'upload_not_found');
      const { code } = error as NodeJS.ErrnoException;
      throw code === 'ENOSPC' || code === 'EDQUOT' ? diskFull() : error;
    } finally {
      await rm(part, { force: true }).catch(() => {});
      this.bytes -= counted;
      this.receiving--;
      this.lastUsed = performance.now();
    }
  }

  /** Runs `update` once: a repeated call gets the first one's result. After a failure the upload is open again. */
  commit<Result extends object>(update: () => Promise<Result>): Promise<Result> {
    const run = async () => {
      if (this.receiving > 0) throw new ApiError('conflict', 'A file of this upload is still coming.');
      const [missing] = this.unfinished;
      if (missing) throw badCheckpoint(`${missing} did not arrive whole. Send it again.`);
      const result = await update().finally(() => {
        this.lastUsed = performance.now();
      });
      this.done = true;
      await this.removeFiles();
      return result;
    };
    this.committing ??= run().catch((error) => {
      this.committing = undefined;
      throw error;
    });
    return this.committing as Promise<Result>;
  }

  /** A commit that is under way ends first. */
  async discard(): Promise<void> {
    this.ending.abort();
    await this.committing?.catch(() => {});
    await this.removeFiles();
  }

  private admit(incoming: IncomingFile): void {
    const { name } = incoming;
    if (!FILE_NAME.test(name) || !isFileName(name)) {
      const rule = 'up to 200 letters, digits and "_.+-", with a letter, a digit or "_" first';
      throw invalid('file', `expected ${rule}, other than tokenwire.json`);
    }
    if (this.committing) throw new ApiError('conflict', 'The upload is committed, or is being committed.');
    this.expectNoOther(incoming);
    const known = this.files.has(name) || this.unfinished.has(name);
    if (this.files.size + this.unfinished.size >= limits.uploadFiles && !known)
      throw new ApiError('tooLarge', `An upload holds at most ${limits.uploadFiles} files.`);
  }

  private expectNoOther({ name, sha256 }: IncomingFile): void {
    if ((this.files.get(name)?.sha256 ?? sha256) === sha256) return;
    throw new ApiError('conflict', `The upload has another ${name}. Each rank's files need names of their own.`);
  }

  private async write(path: string, incoming: IncomingFile, reach: (bytes: number) => void): Promise<UploadedFile> {
    const [checksum, digest] = [createHash('sha256'), new FileDigest()];
    let bytes = 0;
    async function* checked() {
      for await (const chunk of incoming.chunks) {
        bytes += chunk.length;
        reach(bytes);
        checksum.update(chunk);
        digest.update(chunk);
        yield chunk;
      }
    }
    const file = createWriteStream(path, { flush: true, highWaterMark: WRITE_BUFFER_BYTES });
    const closed = new Promise<void>((resolve) => file.once('close', resolve));
    await pipeline(checked(), file, { signal: this.ending.signal }).finally(() => closed);
    const sha256 = checksum.digest('hex');
    if (sha256 === incoming.sha256) return { bytes, sha256, digest: digest.hex() };
    const problem = `The ${bytes} bytes that came as ${incoming.name} have the SHA-256 ${sha256}, not ${incoming.sha256}.`;
    throw new ApiError('invalid', problem, 'sha256', 'bad_checksum');
  }

  /** What stays is cleared up later, as an abandoned folder. */
  private removeFiles(): Promise<void> {
    return rm(this.folder, { recursive: true, force: true, maxRetries: 2 }).catch(() => {});
  }
}
