/** Finds the first stop string to complete in a text that comes in pieces, and holds back what may begin one. */
export class StopStrings {
  matched: string | undefined;
  private held = '';
  /** The parts of what is held that count for a match, but are no part of the text. */
  private hidden: [start: number, end: number][] = [];

  constructor(
    private readonly stops: readonly string[],
    private readonly keepMatch: boolean,
  ) {}

  /** Whether this text is a stop string, or a part of one. */
  mentions(text: string): boolean {
    return this.stops.some((stop) => stop.includes(text));
  }

  /**
   * Returns the text that is now certain. A stop string that completes while not `armed` is ordinary text. A `hidden`
   * piece is given out only as part of a match.
   */
  push(piece: string, armed: boolean, hidden = false): string {
    if (this.stops.length === 0) return piece;
    const text = this.held + piece;
    if (hidden) this.hidden.push([this.held.length, text.length]);
    let end = Number.POSITIVE_INFINITY;
    for (const stop of armed ? this.stops : []) {
      const start = text.indexOf(stop, this.held.length - stop.length + 1);
      if (start < 0 || start + stop.length > end) continue;
      if (start + stop.length < end || stop.length > (this.matched as string).length) this.matched = stop;
      end = start + stop.length;
    }
    if (this.matched !== undefined) {
      this.held = '';
      return this.release(text, end - this.matched.length) + (this.keepMatch ? this.matched : '');
    }
    const certain = Math.min(...this.stops.map((stop) => startOfPartial(text, stop)));
    this.held = text.slice(certain);
    return this.release(text, certain);
  }

  flush(): string {
    const rest = this.held;
    this.held = '';
    return this.release(rest, rest.length);
  }

  private release(text: string, length: number): string {
    if (this.hidden.length === 0) return text.slice(0, length);
    const shown = this.hidden.reduceRight(
      (rest, [start, end]) => rest.slice(0, start) + rest.slice(end),
      text.slice(0, length),
    );
    this.hidden = this.hidden.flatMap(([start, end]) =>
      end > length ? [[Math.max(start - length, 0), end - length]] : [],
    );
    return shown;
  }
}

/** Where the longest end of `text` that begins `marker` starts, or the text's length if it has no such end. */
export function startOfPartial(text: string, marker: string): number {
  const first = marker[0] as string;
  let start = text.indexOf(first, text.length - marker.length + 1);
  while (start >= 0 && !marker.startsWith(text.slice(start))) start = text.indexOf(first, start + 1);
  return start < 0 ? text.length : start;
}
