import { wants } from '../../../proto/columns.js';
import { v1 } from '../../../proto/contract.js';
import type { Constraint, Restriction } from '../../model/constraints/constraint.js';
import { invokedAt } from '../../model/decoder/feeds.js';
import type { SampleRow } from '../../model/sampler/sample-row.js';
import type { Table } from './block-cache.js';

const { FINISH_REASON_LENGTH, FINISH_REASON_STOP } = v1.FinishReason;

/** How a span runs under an adapter that is on the device. */
export interface Seat {
  slot: number;
  /** The name of its merged weights, if it has any. */
  frozen?: string;
  /** It acts only from the last place where the prompt has these tokens. */
  invocation?: number[];
}

/** One attempt at one choice. Its tokens are the prompt, which its siblings share, and then the output. */
export class Sequence {
  readonly attempt: number;
  readonly choiceIndex: number;
  readonly outputIds: number[];
  /** It is to report the experts that its positions go to. */
  readonly routed: boolean;

  /** Its adapter's, while it has one. */
  digest = '';
  /** As in `Span`. */
  slot = 0;
  slotFrom = 0;
  frozen?: string;

  /** For a later turn of an episode, the arrival of its first. */
  episode?: number;

  /** Its blocks, while it has any. */
  table?: Table;
  /** The labels of the oldest weights whose keys and values are in those blocks, if they no longer serve. */
  context?: Pick<v1.SequenceUpdate.$Properties, 'contextVersion' | 'adapterContextVersion'>;
  /** The first prompt position to score. Cleared with the first token, as all scores have been sent by then. */
  scoreFrom?: number;
  /** Where the scores that have been sent end. */
  scoredUntil?: number;
  /** The first position whose rows of the input columns have yet to be sent. */
  inputRowsFrom: number;
  cachedTokens: number;
  started = false;
  sampled = false;

  constraint?: Constraint;
  /** The constraint's word on the next token. */
  restriction?: Restriction;
  /** When the constraint was asked, while its answer is pending. */
  askedAt?: number;

  private counts?: Map<number, number>;

  constructor(
    readonly submission: v1.Submission,
    choice: v1.Sequence,
    readonly arrival: number,
  ) {
    this.attempt = choice.attempt;
    this.choiceIndex = choice.choiceIndex;
    this.outputIds = [...choice.outputIds];
    this.scoreFrom = choice.scoreFrom ?? undefined;
    this.routed = wants(submission.sampling, 'routed_experts');
    this.inputRowsFrom = choice.inputRowsFrom;
    this.cachedTokens = submission.promptIds.length;
    this.frozen = submission.snapshot || undefined;
  }

  take({ slot, frozen, invocation }: Seat): void {
    Object.assign(this, { slot, frozen, slotFrom: invokedAt(this.submission.promptIds, invocation) });
  }

  /** It shares prefixes only with sequences that have the same. Only the blocks of routed ones have their routes. */
  get salt(): string {
    return `${this.submission.snapshot}:${this.digest}:${this.slotFrom}:${this.routed}:${this.submission.cacheSalt}`;
  }

  get length(): number {
    return this.submission.promptIds.length + this.outputIds.length;
  }

  /** The most tokens that it will ever have. */
  get maxLength(): number {
    const { promptIds, sampling } = this.submission;
    return Math.max(promptIds.length + sampling.maxTokens, this.length);
  }

  /** The first prompt position that still needs its score. */
  get nextScored(): number | undefined {
    const position = this.scoreFrom && (this.scoredUntil ?? this.scoreFrom);
    return position && position < this.submission.promptIds.length ? position : undefined;
  }

  /** How many of its first tokens may come from the cache. The next one gives logits, so it is always computed. */
  get reusable(): number {
    return (this.nextScored ?? this.length) - 1;
  }

  /** Whether there is a next token, and all that restricts it is known. */
  get canSample(): boolean {
    return !(this.constraint && !this.restriction) && !this.finishReason();
  }

  get penalized(): boolean {
    const { repetitionPenalty, presencePenalty, frequencyPenalty } = this.submission.sampling;
    return repetitionPenalty !== 1 || Boolean(presencePenalty || frequencyPenalty);
  }

  get lastToken(): number {
    return (this.outputIds[this.outputIds.length - 1] ?? this.submission.promptIds.at(-1)) as number;
  }

  tokens(start: number, end: number): number[] {
    const { promptIds } = this.submission;
    const { length } = promptIds;
    const output = this.outputIds.slice(Math.max(start - length, 0), Math.max(end - length, 0));
    return start >= length ? output : promptIds.slice(start, end).concat(output);
  }

  append(tokenId: number): void {
    this.outputIds.push(tokenId);
    this.counts?.set(tokenId, (this.counts.get(tokenId) ?? 0) + 1);
    this.sampled = true;
    this.scoreFrom = undefined;
    this.restriction = undefined;
  }

  /** Why there is no next token, if there is none. */
  finishReason(): v1.FinishReason | undefined {
    const { stopTokenIds, maxTokens } = this.submission.sampling;
    if (this.outputIds.length > 0 && stopTokenIds.includes(this.lastToken)) return FINISH_REASON_STOP;
    if (this.outputIds.length >= maxTokens) return FINISH_REASON_LENGTH;
    return this.restriction?.complete ? FINISH_REASON_STOP : undefined;
  }

  sampleRow(): SampleRow {
    const { sampling } = this.submission;
    const { choiceIndex, restriction } = this;
    if (this.penalized) this.counts ??= this.count();
    const position = this.length;
    const outputLength = this.outputIds.length;
    return { sampling, seed: sampling.seed, choiceIndex, position, outputLength, restriction, counts: this.counts };
  }

  private count(): Map<number, number> {
    const { promptIds, sampling } = this.submission;
    const counts = new Map<number, number>();
    if (sampling.repetitionPenalty !== 1) for (const id of promptIds) counts.set(id, 0);
    for (const id of this.outputIds) counts.set(id, (counts.get(id) ?? 0) + 1);
    return counts;
  }
}
