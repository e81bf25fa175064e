import type { v1 } from '../../../proto/contract.js';
import { isForced } from '../../model/constraints/forced-token.js';
import type { Scored } from '../../model/sampler/sample-row.js';
import type { BackendCounters, Ending, StepReport } from '../backend.js';
import type { Sequence } from './sequence.js';

type Update = v1.SequenceUpdate.$Properties & {
  tokenIds: number[];
  logprobs: number[];
  rawLogprobs: number[];
  temperedLogprobs: number[];
  forcedPositions: number[];
  topLogprobs: v1.TopLogprobs.$Properties[];
};
type News = Pick<StepReport, 'accepted' | 'started' | 'updates'>;

/** Collects what happens to sequences until the next report, with one update for each. */
export class Outbox {
  readonly counters: BackendCounters = { steps: 0, promptTokens: 0, cachedTokens: 0, outputTokens: 0 };
  readonly #accepted: number[] = [];
  readonly #started: number[] = [];
  readonly #updates = new Map<Sequence, Update>();
  /** The other updates hold only tokens, and wait for more. */
  readonly #due = new Set<Sequence>();

  accept(sequence: Sequence): void {
    this.#accepted.push(sequence.attempt);
  }

  start(sequence: Sequence): void {
    if (!sequence.started) this.#started.push(sequence.attempt);
    sequence.started = true;
  }

  scores(sequence: Sequence, start: number, scores: Scored[]): void {
    this.#update(sequence).promptScores = {
      start,
      logprobs: scores.map(({ logprob }) => logprob),
      ranks: scores.map(({ rank }) => rank as number),
      topLogprobs: scores.flatMap(({ top }) => top ?? []),
    };
  }

  /** Comes before the sequence appends the token. */
  token(sequence: Sequence, { tokenId, logprob, rawLogprob, temperedLogprob, top }: Scored): void {
    const { sampling, tokensPerUpdate } = sequence.submission;
    const update = this.#open(sequence);
    const { tokenIds, logprobs, rawLogprobs, temperedLogprobs, forcedPositions, topLogprobs } = update;
    if (sequence.context) Object.assign(update, sequence.context);
    tokenIds.push(tokenId);
    if (sampling.logprobs !== null) logprobs.push(logprob);
    if (rawLogprob !== undefined) rawLogprobs.push(rawLogprob);
    if (temperedLogprob !== undefined) temperedLogprobs.push(temperedLogprob);
    if (sampling.forcedPositions && isForced(sampling, sequence.outputIds.length, sequence.restriction?.mask)) {
      forcedPositions.push(sequence.outputIds.length);
    }
    if (top) topLogprobs.push(top);
    // An update has one context, and an older one ends whenever the sequence gives up its blocks.
    if (tokenIds.length >= tokensPerUpdate || sequence.context) this.#due.add(sequence);
    if (!sequence.sampled) this.#promptRead(sequence);
    this.counters.outputTokens++;
  }

  finish(sequence: Sequence, reason: v1.FinishReason): void {
    this.#update(sequence).finishReason = reason;
    if (!sequence.sampled) this.#promptRead(sequence);
  }

  /** For a sequence that has not reached an end of its own. */
  cut(sequence: Sequence, ending: Ending): void {
    Object.assign(this.#update(sequence), ending);
  }

  /** Puts the tokens that these sequences have gathered into the next report. */
  release(sequences: Iterable<Sequence>): void {
    for (const sequence of sequences) if (this.#updates.has(sequence)) this.#due.add(sequence);
  }

  get empty(): boolean {
    return this.#accepted.length + this.#started.length + this.#due.size === 0;
  }

  take(): News {
    const updates = [...this.#due].map((sequence) => this.#open(sequence));
    for (const sequence of this.#due) this.#updates.delete(sequence);
    this.#due.clear();
    return { accepted: this.#accepted.splice(0), started: this.#started.splice(0), updates };
  }

  #update(sequence: Sequence): Update {
    this.#due.add(sequence);
    return this.#open(sequence);
  }

  #open(sequence: Sequence): Update {
    const { attempt, outputIds } = sequence;
    const update = this.#updates.get(sequence) ?? {
      attempt,
      start: outputIds.length,
      tokenIds: [],
      logprobs: [],
      rawLogprobs: [],
      temperedLogprobs: [],
      forcedPositions: [],
      topLogprobs: [],
    };
    this.#updates.set(sequence, update);
    return update;
  }

  #promptRead(sequence: Sequence): void {
    this.#update(sequence).cachedTokens = sequence.cachedTokens;
    this.counters.promptTokens += sequence.submission.promptIds.length;
    this.counters.cachedTokens += sequence.cachedTokens;
  }
}
