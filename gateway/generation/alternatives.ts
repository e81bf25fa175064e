import { ApiError } from '../ground/errors.js';

/** What comes beside one logprob: the best tokens, and the logprobs of the request's given tokens. */
export interface Alternatives {
  tokenIds: number[];
  logprobs: number[];
  givenLogprobs?: number[];
}

/** JSON has no infinity, so a token that could not have been drawn gets OpenAI's stand-in. */
export function finite(logprob: number): number {
  if (Number.isNaN(logprob)) throw new Error('A worker sent NaN as a logprob');
  return Number.isFinite(logprob) ? logprob : -9999;
}

/** Positions come in pages, so that a long list never moves. */
const PAGE = 64;

/** The alternatives of a run of positions, at eight bytes each. They are float32 on the wire too. */
export class AlternativesList {
  length = 0;
  /** For each position: how many best tokens it has, their IDs, their logprobs, and the given tokens' logprobs. */
  private readonly pages: Float32Array[] = [];
  private readonly width: number;

  constructor(
    private readonly best: number,
    private readonly given: number,
  ) {
    this.width = best + given && 1 + 2 * best + given;
  }

  /** Whether anything comes beside a logprob. */
  get wanted(): boolean {
    return this.width > 0;
  }

  push(top: Alternatives | undefined): void {
    const { best, width } = this;
    const { tokenIds = [], logprobs = [], givenLogprobs = [] } = top ?? {};
    if (givenLogprobs.length !== this.given) {
      throw new ApiError('invalid', 'This worker cannot score given tokens. Upgrade it.', 'logprob_token_ids');
    }
    if (this.length === PAGE * this.pages.length) this.pages.push(new Float32Array(PAGE * width));
    const page = this.pages[Math.floor(this.length / PAGE)] as Float32Array;
    const [start, count] = [(this.length++ % PAGE) * width, Math.min(tokenIds.length, best)];
    // float32 holds every integer up to 2^24, and so any token ID.
    page[start] = count;
    for (let at = 0; at < count; at++) {
      page[start + 1 + at] = tokenIds[at] as number;
      page[start + 1 + best + at] = logprobs[at] as number;
    }
    for (let at = 0; at < this.given; at++) page[start + 1 + 2 * best + at] = finite(givenLogprobs[at] as number);
  }

  get(position: number): Alternatives | undefined {
    if (position < 0 || position >= this.length) return undefined;
    const page = this.pages[Math.floor(position / PAGE)] as Float32Array;
    const start = (position % PAGE) * this.width;
    const run = (offset: number, count: number) => {
      const values: number[] = [];
      while (values.length < count) values.push(page[start + offset + values.length] as number);
      return values;
    };
    const count = page[start] as number;
    const givenLogprobs = this.given ? run(1 + 2 * this.best, this.given) : undefined;
    return { tokenIds: run(1, count), logprobs: run(1 + this.best, count), givenLogprobs };
  }

  toArray(): Alternatives[] {
    return Array.from({ length: this.length }, (_, position) => this.get(position) as Alternatives);
  }
}
