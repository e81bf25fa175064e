// Drafts by running an int8 copy of the model with the noise that the model itself will get, so the two nearly always
// draw the same token. The copy reads the model's own keys and values, and writes its own where the step will overwrite
// them. It runs without adapters, and knows a constraint's word and the penalties only as they are before the draft.
import { v1 } from '../../../../proto/contract.js';
import type { Model } from '../../../model/model.js';
import type { HeldLogits, Task } from '../../../model/runner.js';
import type { SampleRow, Scored } from '../../../model/sampler/sample-row.js';
import type { Work } from '../scheduler.js';
import type { Sequence } from '../sequence.js';

export type CoarseModel = Pick<Model, 'prepareCoarse' | 'runCoarse' | 'draw'>;

/** One sequence's draft, as it grows. */
export interface Draft {
  work: Work;
  tokens: number[];
  /** The most tokens that it may have. */
  room: number;
}

/** The copy is taken to have been right this often, beside what is counted. The counts fade with each step. */
const prior = { hits: 39, trials: 40 };
const fading = 0.995;

export class CoarseProposer {
  /** By what the copy does not know of a sequence. */
  private readonly counts = new Map<string, typeof prior>();
  private readonly samplings = new WeakMap<v1.Sampling, v1.Sampling>();

  constructor(readonly model: CoarseModel) {}

  /** How often its token is expected to be right. */
  rate(sequence: Sequence): number {
    const { hits, trials } = this.countsOf(sequence);
    return (hits + prior.hits) / (trials + prior.trials);
  }

  judge(sequence: Sequence, right: boolean): void {
    const counts = this.countsOf(sequence);
    counts.hits += Number(right);
    counts.trials++;
  }

  fade(): void {
    for (const counts of this.counts.values()) {
      counts.hits *= fading;
      counts.trials *= fading;
    }
  }

  /** Grows the drafts to about `rows` tokens in all. The copy's runs have drafts of their own, from `guess`. */
  propose(drafts: Draft[], rows: number, guess: (drafts: Draft[]) => number[][]): void {
    const growing = () => drafts.filter(({ tokens, room }) => tokens.length < room);
    const total = () => drafts.reduce((sum, { tokens }) => sum + tokens.length, 0);
    for (let open = growing(); open.length > 0 && total() < rows; open = growing()) this.extend(open, guess(open));
  }

  private extend(drafts: Draft[], guesses: number[][]): void {
    const outcomes = this.model.runCoarse(drafts.map((draft, at) => this.task(draft, guesses[at] as number[])));
    let drawn = outcomes.flatMap(({ tokens = [] }) => tokens);
    let going = drafts.map((draft, at) => ({ draft, guessed: guesses[at], held: outcomes[at]?.held }));
    for (let depth = 0; going.length > 0; depth++) {
      going = going.filter(
        ({ draft, guessed }, at) => append(draft, drawn[at]) && draft.tokens.at(-1) === guessed?.[depth],
      );
      const picks = going.map(({ draft, held }) => ({ logits: held?.[depth] as HeldLogits, row: this.row(draft) }));
      drawn = this.model.draw(picks) ?? [];
    }
  }

  private task(draft: Draft, guessed: number[]): Task {
    const { blocks, start, sequence } = draft.work;
    const tokens = [draft.tokens.at(-1) ?? sequence.lastToken];
    return { blocks, start: start + draft.tokens.length, tokens, draft: guessed, row: this.row(draft) };
  }

  /** The model's own row for the token after the draft, less all that only describes a token. */
  private row({ work, tokens: { length } }: Draft): SampleRow {
    const row = work.row as SampleRow;
    let sampling = this.samplings.get(row.sampling);
    sampling ??= new v1.Sampling({ ...row.sampling, logprobs: null, columns: [], givenTokenIds: [] });
    this.samplings.set(row.sampling, sampling);
    const restriction = length === 0 ? row.restriction : undefined;
    return { ...row, sampling, restriction, position: row.position + length, outputLength: row.outputLength + length };
  }

  private countsOf(sequence: Sequence): typeof prior {
    const kind = [sequence.slot, Boolean(sequence.constraint), sequence.penalized].join();
    const counts = this.counts.get(kind) ?? { hits: 0, trials: 0 };
    this.counts.set(kind, counts);
    return counts;
  }
}

/** Returns whether the draft has room for more. Nothing follows a stop token, so that needs no row. */
function append(draft: Draft, token: Scored | undefined): boolean {
  const { stopTokenIds } = draft.work.sequence.submission.sampling;
  if (!token || token.fault || stopTokenIds.includes(token.tokenId)) draft.room = draft.tokens.length;
  else draft.tokens.push(token.tokenId);
  return draft.tokens.length < draft.room;
}
