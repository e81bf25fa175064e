/** Finds the first stop string to complete in a text that comes in pieces, and holds back what may begin one. */
export class StopStrings {
  matched: string | undefined;
  private held = '';

  constructor(
    private readonly stops: readonly string[],
    private readonly keepMatch: boolean,
  ) {}

  /** Returns the text that is now certain. A stop string that completes while not `armed` is ordinary text. */
  push(piece: string, armed: boolean): string {
    if (this.stops.length === 0) return piece;
    const text = this.held + piece;
    let end = Number.POSITIVE_INFINITY;
    for (const stop of armed ? this.stops : []) {
      const start = text.indexOf(stop, this.held.length - stop.length + 1);
      if (start < 0 || start + stop.length > end) continue;
      if (start + stop.length < end || stop.length > (this.matched as string).length) this.matched = stop;
      end = start + stop.length;
    }
    if (this.matched !== undefined) {
      this.held = '';
      return text.slice(0, this.keepMatch ? end : end - this.matched.length);
    }
    const certain = Math.min(...this.stops.map((stop) => startOfPartial(text, stop)));
    this.held = text.slice(certain);
    return text.slice(0, certain);
  }

  flush(): string {
    const rest = this.held;
    this.held = '';
    return rest;
  }
}

/** Where the longest end of `text` that begins `marker` starts, or the text's length if it has no such end. */
export function startOfPartial(text: string, marker: string): number {
  const first = marker[0] as string;
  let start = text.indexOf(first, text.length - marker.length + 1);
  while (start >= 0 && !marker.startsWith(text.slice(start))) start = text.indexOf(first, start + 1);
  return start < 0 ? text.length : start;
}
