// The tokens whose logprobs are wanted beside a sequence's own: a row for each scored position.
import { z } from 'zod';
import { countField, tokenIdsField } from '../../../generation/settings/fields.js';
import { invalid } from '../../../ground/errors.js';

const PADDING = -1;

const packedIds = z.object({ data: z.base64(), shape: z.tuple([countField, countField]), dtype: z.literal('int32') });

export const candidatesField = z.union(
  [z.array(tokenIdsField), packedIds],
  'expected a list of token IDs for each scored position, or those as a packed int32 array',
);

type CandidatesField = z.infer<typeof candidatesField>;

/** The length of the longest row. */
export function widthOf(field: CandidatesField): number {
  return Array.isArray(field) ? field.reduce((most, row) => Math.max(most, row.length), 0) : field.shape[1];
}

/** Rows of one width, end to end. Workers know no padding, so they score token 0 in its place. */
export class Candidates {
  readonly width: number;
  readonly ids: number[] = [];
  private readonly padding: Uint8Array;

  constructor(field: CandidatesField, rows: number, param: string) {
    const given = Array.isArray(field) ? field.length : field.shape[0];
    if (given !== rows) throw invalid(param, `has ${given} rows for ${rows} scored tokens`);
    this.width = widthOf(field);
    this.padding = new Uint8Array(rows * this.width);
    const idAt = Array.isArray(field) ? this.fromLists(field) : this.fromBytes(field.data, param);
    for (let at = 0; at < this.padding.length; at++) {
      const id = idAt(at);
      this.padding[at] = Number(id === PADDING);
      this.ids.push(id === PADDING ? 0 : id);
    }
  }

  /** A worker's logprobs of `ids`, with no probability for the padding. */
  withoutPadding(logprobs: ArrayLike<number>): Float32Array<ArrayBuffer> {
    if (logprobs.length !== this.ids.length) throw new Error('A worker scored other candidates than it was given');
    return new Float32Array(logprobs).map((logprob, at) => (this.padding[at] ? -Infinity : logprob));
  }

  private fromLists(rows: number[][]) {
    return (at: number) => rows[Math.floor(at / this.width)]?.[at % this.width] ?? PADDING;
  }

  private fromBytes(data: string, param: string) {
    const bytes = Buffer.from(data, 'base64');
    const size = 4 * this.padding.length;
    if (bytes.length !== size) throw invalid(param, `has ${bytes.length} bytes, where its shape takes ${size}`);
    return (at: number) => bytes.readInt32LE(4 * at);
  }
}
