// A kept set of weights: a flat folder that is named by the digest of its files, and how it travels between processes.
import { createHash } from 'node:crypto';
import { createReadStream } from 'node:fs';
import { type FileHandle, open, readdir } from 'node:fs/promises';
import { join } from 'node:path';
import { ADAPTER_FOLDER, isBroadcast, type v1 } from './contract.js';

export type KeptSet = Pick<v1.KeptSet, 'shelf' | 'digest'>;
export type Piece = Pick<v1.Piece, 'file' | 'data'>;

/** A gateway's note in a kept folder. It is no part of the set. */
export const MANIFEST = 'tokenwire.json';
/** Part of the format, since a file's digest is taken over the digests of its chunks. */
export const CHUNK_BYTES = 8 << 20;
const PIECE_BYTES = 1 << 20;

/** How many bytes may be under way. HTTP/2's own 64 KiB would carry 3 MB/s over a round trip of 20 ms. */
export const TRANSFER_WINDOW_BYTES = 16 << 20;

export const baseSet = (digest: string): KeptSet => ({ shelf: '', digest });
export const adapterSet = (digest: string): KeptSet => ({ shelf: ADAPTER_FOLDER, digest });

/** Under `--checkpoint-dir`. */
export const pathOf = ({ shelf, digest }: KeptSet) => join(shelf, digest);

/** Starting weights and a broadcast have no kept set. */
export function setsOf({ checkpointDigest, adapters }: v1.FleetState): KeptSet[] {
  const base = checkpointDigest && !isBroadcast(checkpointDigest) ? [baseSet(checkpointDigest)] : [];
  return [...base, ...adapters.map(({ digest }) => adapterSet(digest))];
}

/** Those and the snapshots', which a worker keeps, but can serve without. */
export const keptSetsOf = (state: v1.FleetState): KeptSet[] => [
  ...setsOf(state),
  ...state.snapshots.flatMap(({ checkpointDigest }) => (checkpointDigest ? baseSet(checkpointDigest) : [])),
];

/** Whether a file of this name stays in its folder, and is neither hidden nor ours. */
export const isFileName = (name: string) => /^[^./\0][^/\0]*$/.test(name) && name !== MANIFEST;

export class FileDigest {
  private readonly whole = createHash('sha256');
  private chunk = createHash('sha256');
  private filled = 0;

  update(bytes: Uint8Array): void {
    for (let at = 0; at < bytes.length; ) {
      const part = bytes.subarray(at, at + CHUNK_BYTES - this.filled);
      this.chunk.update(part);
      this.filled += part.length;
      at += part.length;
      if (this.filled === CHUNK_BYTES) this.endChunk();
    }
  }

  hex(): string {
    if (this.filled > 0) this.endChunk();
    return this.whole.digest('hex');
  }

  private endChunk(): void {
    this.whole.update(this.chunk.digest());
    this.chunk = createHash('sha256');
    this.filled = 0;
  }
}

/** From each file's digest, by name. */
export function setDigest(files: Map<string, string>): string {
  const listing = [...files.keys()].sort().map((name) => [name, files.get(name)]);
  return createHash('sha256').update(JSON.stringify(listing)).digest('hex');
}

/** Each file is an empty piece with its name, and then its bytes in pieces without one. */
export async function* readSet(folder: string, wanted = isFileName): AsyncGenerator<Piece> {
  for (const file of (await readdir(folder)).filter(wanted)) {
    yield { file, data: new Uint8Array() };
    for await (const data of createReadStream(join(folder, file), { highWaterMark: PIECE_BYTES })) {
      yield { file: '', data };
    }
  }
}

/** Fills an empty folder, and returns the files' digest. Rejects if they should have another. */
export async function writeSet(folder: string, pieces: AsyncIterable<Piece>, digest?: string): Promise<string> {
  const digests = new Map<string, string>();
  let current: { name: string; handle: FileHandle; digest: FileDigest } | undefined;
  const finish = async () => {
    if (!current) return;
    digests.set(current.name, current.digest.hex());
    await current.handle.sync();
    await current.handle.close();
  };
  try {
    for await (const { file, data } of pieces) {
      if (file) {
        if (!isFileName(file)) throw new Error(`${JSON.stringify(file)} cannot name a file of weights.`);
        await finish();
        current = { name: file, handle: await open(join(folder, file), 'wx'), digest: new FileDigest() };
      }
      const written = current?.handle.writeFile(data);
      current?.digest.update(data);
      await written;
    }
    await finish();
  } finally {
    await current?.handle.close();
  }
  const found = setDigest(digests);
  if (digest !== undefined && found !== digest)
    throw new Error(`The files that came do not have the digest ${digest}.`);
  return found;
}
