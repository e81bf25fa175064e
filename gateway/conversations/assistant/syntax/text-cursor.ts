import { startOfPartial } from '../../../generation/stop-strings.js';

/** A step of a parser. It yields when it needs more text. */
export type Reading<Result> = Generator<void, Result, void>;

/** Why a text is over: the model ended it, a stop string did, or it was cut short. */
export type Ending = 'token' | 'string' | 'cut';

/** Text that comes in pieces. Each method waits until its answer is certain, so none depends on the pieces. */
export class TextCursor {
  /** What has come and has not been taken. */
  rest = '';
  ending: Ending | undefined;
  /** How many characters have been taken. */
  taken = 0;
  private recorded: string | undefined;

  /** Reads a text that is all there. */
  static read<Result>(text: string, read: (input: TextCursor) => Reading<Result>): Result {
    const input = Object.assign(new TextCursor(), { rest: text, ending: 'token' });
    return read(input).next().value as Result;
  }

  take(length: number): string {
    const taken = this.rest.slice(0, length);
    this.rest = this.rest.slice(length);
    this.taken += taken.length;
    if (this.recorded !== undefined) this.recorded += taken;
    return taken;
  }

  /** Undoes the taking of `text`. */
  giveBack(text: string): void {
    this.rest = text + this.rest;
    this.taken -= text.length;
    this.recorded = this.recorded?.slice(0, this.recorded.length - text.length);
  }

  startRecording(): void {
    this.recorded = '';
  }

  /** What has been taken since the recording started. */
  stopRecording(): string {
    const { recorded = '' } = this;
    this.recorded = undefined;
    return recorded;
  }

  /** The first of `markers` that comes next, after any white space. */
  *peek(...markers: string[]): Reading<string | undefined> {
    for (; ; yield) {
      const rest = this.rest.trimStart();
      const marker = markers.find((each) => rest.startsWith(each) || (!this.ending && each.startsWith(rest)));
      if (marker === undefined || rest.startsWith(marker)) return marker;
    }
  }

  /** As `peek`, and takes the marker with the white space. */
  *eat(...markers: string[]): Reading<string | undefined> {
    const marker = yield* this.peek(...markers);
    if (marker !== undefined) this.take(this.rest.length - this.rest.trimStart().length + marker.length);
    return marker;
  }

  /** Whether nothing is left but white space and a beginning of `marker`. If so, it takes that. */
  *endsWithin(marker = ''): Reading<boolean> {
    for (; marker.startsWith(this.rest.trimStart()); yield) {
      if (!this.ending) continue;
      this.take(this.rest.length);
      return true;
    }
    return false;
  }

  /** The next character, which is not taken. Empty at the end. */
  *next(): Reading<string> {
    while (!this.rest && !this.ending) yield;
    return this.rest.charAt(0);
  }

  /** Takes a run of characters. `run` has the form /^[...]+/. */
  *span(run: RegExp): Reading<string> {
    for (let text = ''; ; yield) {
      text += this.take(run.exec(this.rest)?.[0].length ?? 0);
      if (this.rest || this.ending) return text;
    }
  }

  /**
   * Hands `sink` the text up to the earliest of `markers`, and returns that marker, which is not taken. With
   * `withNewlines`, nor are the newlines before it.
   */
  *until(markers: string[], sink: (text: string) => void, withNewlines = false): Reading<string | undefined> {
    for (; ; yield) {
      const { rest, ending } = this;
      let end = rest.length;
      let found: string | undefined;
      for (const marker of markers) {
        const whole = rest.slice(0, end + marker.length - 1).indexOf(marker);
        const start = whole >= 0 || ending ? whole : startOfPartial(rest, marker);
        if (start < 0 || start >= end) continue;
        end = start;
        found = whole >= 0 ? marker : undefined;
      }
      if (withNewlines && markers.length > 0 && (found || !ending)) while (rest[end - 1] === '\n') end--;
      if (end > 0) sink(this.take(end));
      if (found || ending) return found;
    }
  }

  /** As `until`, with the text in one piece. */
  *upTo(...markers: string[]): Reading<{ text: string; marker: string | undefined }> {
    let text = '';
    const marker = yield* this.until(markers, (piece) => {
      text += piece;
    });
    return { text, marker };
  }
}
