// Reads files and zstd frames a part at a time, so that no size that they claim is ever allocated.
import { readSync } from 'node:fs';
import { ZSTDDecoder } from 'zstddec/stream';

/** A fault of the delta, or of its fit to the base. */
export class BadDelta extends Error {}

/** A part of an open file. */
export interface Span {
  descriptor: number;
  offset: number;
  bytes: number;
}

export const PART_BYTES = 1 << 19;
/** The decoder reports a damaged frame only by giving nothing, again and again. A sound one does so at its very end. */
const MOST_EMPTY_PARTS = 8;

const decoder = new ZSTDDecoder();
await decoder.init();

export function readAt(descriptor: number, position: number, target: Uint8Array): void {
  for (let done = 0; done < target.length; ) {
    const read = readSync(descriptor, target, done, target.length - done, position + done);
    if (read === 0) throw new BadDelta('its file is cut off');
    done += read;
  }
}

/** Each part is overwritten by the next, and is aligned for any typed array. */
export function* partsOf({ descriptor, offset, bytes }: Span): Generator<Uint8Array> {
  const buffer = new Uint8Array(Math.min(bytes, PART_BYTES));
  for (let at = 0; at < bytes; at += PART_BYTES) {
    const part = buffer.subarray(0, bytes - at);
    readAt(descriptor, offset + at, part);
    yield part;
  }
}

/** zstd itself refuses a frame that needs a window of more than 128 MiB. */
export function* decompressed(span: Span): Generator<Uint8Array> {
  let empty = 0;
  function* input() {
    for (const part of partsOf(span)) {
      empty = 0;
      yield part;
    }
  }
  try {
    for (const part of decoder.decodeStreaming(input())) {
      empty = part.length > 0 ? 0 : empty + 1;
      if (empty > MOST_EMPTY_PARTS)
        throw new BadDelta('its data is damaged, is not zstd, or needs a window over 128 MiB');
      yield part;
    }
  } catch (error) {
    if (error instanceof BadDelta || (error as NodeJS.ErrnoException).syscall) throw error;
    throw new BadDelta('its zstd data is cut off or damaged');
  }
}

export class ByteReader {
  private rest: Uint8Array = new Uint8Array();
  private buffer = new Uint8Array();

  constructor(private readonly parts: Iterator<Uint8Array>) {}

  /** The result is overwritten by the next, and is aligned for any typed array. */
  take(bytes: number): Uint8Array {
    if (bytes > this.buffer.length) this.buffer = new Uint8Array(bytes);
    for (let at = 0; at < bytes; ) {
      if (!this.hasMore()) throw new BadDelta('its data is too short');
      const part = this.rest.subarray(0, bytes - at);
      this.buffer.set(part, at);
      this.rest = this.rest.subarray(part.length);
      at += part.length;
    }
    return this.buffer.subarray(0, bytes);
  }

  skip(bytes: number): void {
    for (let left = bytes; left > 0; left -= PART_BYTES) this.take(Math.min(left, PART_BYTES));
  }

  /** A decoder also frees its memory only at its end. */
  expectEnd(): void {
    if (this.hasMore()) throw new BadDelta('its data is too long');
  }

  private hasMore(): boolean {
    while (this.rest.length === 0) {
      const { done, value } = this.parts.next();
      if (done) return false;
      this.rest = value;
    }
    return true;
  }
}
