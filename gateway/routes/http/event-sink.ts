import { Postponed, takeChunk } from '../../ground/json/stringify.js';

const chunkLength = 64 * 1024;

/** Where one reply's events go. Frames with long lists in them are written a piece at a time. */
export abstract class EventSink {
  private readonly postponed = new Postponed();
  /** The rest of frames that were too long to be written at once. */
  private rest: Iterator<string> | undefined;

  /** While the reader is behind, or once it is gone, nothing more should be written. */
  abstract get blocked(): boolean;

  abstract onDrain(listener: () => void): void;

  /** Writes the last frames, which may come while an earlier one is not `complete`. */
  abstract end(frames: string): void;

  protected abstract send(text: string): void;

  /** Whether all that was given to `write` has been written. Until then, `resume` must be called in its place. */
  get complete(): boolean {
    return !this.rest;
  }

  /** Returns how many characters it has written. */
  write(build: () => string): number {
    const frames = this.postponed.pieces(this.postponed.collect(build));
    if (typeof frames === 'string') return this.put(frames);
    this.rest = frames;
    return this.resume();
  }

  resume(): number {
    const chunk = takeChunk(this.rest as Iterator<string>, chunkLength);
    if (chunk.length < chunkLength) this.rest = undefined;
    return this.put(chunk);
  }

  private put(text: string): number {
    if (text) this.send(text);
    return text.length;
  }
}
