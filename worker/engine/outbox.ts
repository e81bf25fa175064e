import { v1 } from '../../proto/contract.js';
import type { BackendCounters, StepReport } from '../backend.js';
import type { Scored } from '../model/sampler.js';
import type { Sequence } from './sequence.js';

type Update = v1.SequenceUpdate.$Properties;
type News = Pick<StepReport, 'accepted' | 'started' | 'updates'>;

/** Collects what happens to sequences until the next report, with one update for each. */
export class Outbox {
  readonly counters: BackendCounters = { steps: 0, promptTokens: 0, cachedTokens: 0, outputTokens: 0 };
  readonly #accepted: number[] = [];
  readonly #started: number[] = [];
  readonly #updates = new Map<Sequence, Update>();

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
  token(sequence: Sequence, { tokenId, logprob, top }: Scored): void {
    const update = this.#update(sequence);
    update.tokenIds = [tokenId];
    if (sequence.submission.sampling.logprobs !== null) update.logprobs = [logprob];
    if (top) update.topLogprobs = [top];
    if (!sequence.sampled) this.#promptRead(sequence);
    this.counters.outputTokens++;
  }

  finish(sequence: Sequence, reason: v1.FinishReason): void {
    this.#update(sequence).finishReason = reason;
    if (!sequence.sampled && reason !== v1.FinishReason.FINISH_REASON_ABORT) this.#promptRead(sequence);
  }

  fail(sequence: Sequence, error: v1.SequenceError.$Properties): void {
    Object.assign(this.#update(sequence), { finishReason: v1.FinishReason.FINISH_REASON_ERROR, error });
  }

  get empty(): boolean {
    return this.#accepted.length + this.#started.length + this.#updates.size === 0;
  }

  take(): News {
    const updates = [...this.#updates.values()];
    this.#updates.clear();
    return { accepted: this.#accepted.splice(0), started: this.#started.splice(0), updates };
  }

  #update(sequence: Sequence): Update {
    const update = this.#updates.get(sequence) ?? { attempt: sequence.attempt, start: sequence.outputIds.length };
    this.#updates.set(sequence, update);
    return update;
  }

  #promptRead(sequence: Sequence): void {
    this.#update(sequence).cachedTokens = sequence.cachedTokens;
    this.counters.promptTokens += sequence.submission.promptIds.length;
    this.counters.cachedTokens += sequence.cachedTokens;
  }
}
