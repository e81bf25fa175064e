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
  const { text } = record;
  return text.released.slice(start, end).join('') + (finish ? text.finish() : '');
}

/** A reader's place in a generation's records. A slow reader just gets larger deltas. */
export class Cursor {
  private readonly positions: Map<TokenRecord, number>;

  constructor(records: readonly TokenRecord[]) {
    this.positions = new Map(records.map((record) => [record, 0]));
  }

  get done(): boolean {
    return this.positions.size === 0;
  }

  /** The next delta of each choice that has one. Only a choice's first delta starts at 0. */
  *read(): Generator<Delta> {
    for (const [record, start] of this.positions) {
      const { finish, ids } = record;
      // A first delta carries the prompt's scores, which another choice may still be waiting for.
      if ((ids.length === start && !finish) || record.input.scoreFrom !== undefined) continue;
      if (finish) this.positions.delete(record);
      else this.positions.set(record, ids.length);
      yield { record, start, end: ids.length, finish };
    }
  }
}
