import type { Finish, TokenRecord } from './token-record.js';

/** What is new in one choice: the output positions from `start` up to `end`, and perhaps the finish. */
export interface Delta {
  record: TokenRecord;
  start: number;
  end: number;
  finish: Finish | undefined;
}

/** All of a finished choice as one delta, so that a reply without streaming is built by the same code as a stream. */
export function wholeDelta(record: TokenRecord): Delta {
  return { record, start: 0, end: record.ids.length, finish: record.finish };
}

export function textOf({ record, start, end, finish }: Delta): string {
  if (start === 0 && finish) return record.wholeText;
  const { text } = record;
  return text.released.slice(start, end).join('') + (finish ? text.finish() : '');
}

/** Where each delta is sent with all before it, a long output's must add this share of it, or the cost is quadratic. */
const cumulativeGrowth = 1 / 64;

/** A reader's place in a generation's records. A slow reader just gets larger deltas. */
export class Cursor {
  /** Where each record has been read to, or -1 past its finish. */
  private readonly positions: number[];
  private unfinished: number;
  private turn = 0;

  constructor(
    private readonly records: readonly TokenRecord[],
    private readonly cumulative = false,
  ) {
    this.positions = records.map(() => 0);
    this.unfinished = records.length;
  }

  get done(): boolean {
    return this.unfinished === 0;
  }

  /** The choices take turns. Only a choice's first delta starts at 0. */
  next(): Delta | undefined {
    const { records, positions } = this;
    for (let left = records.length; left > 0; left--) {
      const index = this.turn;
      this.turn = (index + 1) % records.length;
      const record = records[index] as TokenRecord;
      const start = positions[index] as number;
      const { finish, ids } = record;
      const least = this.cumulative ? Math.max(Math.floor(start * cumulativeGrowth), 1) : 1;
      // A first delta carries the prompt's scores, which another choice may still be waiting for.
      if (start < 0 || (ids.length - start < least && !finish) || record.input.scoreFrom !== undefined) continue;
      positions[index] = finish ? -1 : ids.length;
      if (finish) this.unfinished--;
      return { record, start, end: ids.length, finish };
    }
    return undefined;
  }
}
