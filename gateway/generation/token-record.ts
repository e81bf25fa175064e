import { v1 } from '../../proto/contract.js';
import type { Vocabulary } from '../model/vocabulary.js';
import { countCodePoints } from './code-points.js';
import { Detokenizer } from './detokenizer.js';
import { type Alternatives, finite, type Prompt, type PromptRecord } from './prompt-record.js';
import { StopStrings } from './stop-strings.js';

export interface Finish {
  reason: 'stop' | 'length' | 'abort';
  /** The stop token or stop string. */
  matched: number | string | null;
}

/** The output positions from `start` up to `end` were sampled by these weights. */
export interface VersionSpan {
  version: string;
  start: number;
  end: number;
}

export const finishReasons = {
  stop: v1.FinishReason.FINISH_REASON_STOP,
  length: v1.FinishReason.FINISH_REASON_LENGTH,
  abort: v1.FinishReason.FINISH_REASON_ABORT,
};

/**
 * One choice's output. It only grows, a token at a time, so nothing in it depends on how a worker grouped the tokens.
 * Text, usage and every ID field of every dialect are views of it.
 */
export class TokenRecord {
  readonly ids: number[] = [];
  readonly logprobs: number[] = [];
  readonly alternatives: Alternatives[] = [];
  readonly versions: VersionSpan[] = [];
  /** The text that each token made certain, which lags behind while a character or a stop string is incomplete. */
  readonly released: string[] = [];
  /** The length of the decoded text after each token, in code points. */
  readonly textEnds: number[] = [];
  /** The text that was still held back at the finish. */
  tail = '';
  finish: Finish | undefined;
  readonly prompt: Prompt;
  private readonly detokenizer = new Detokenizer();
  private readonly stopStrings: StopStrings;

  /** `index` is its place among the request's choices. */
  constructor(
    readonly index: number,
    readonly input: PromptRecord,
    private readonly stopTokens: ReadonlySet<number>,
    private readonly vocabulary: Vocabulary,
  ) {
    this.prompt = input.prompt;
    this.stopStrings = new StopStrings(this.prompt.settings.stop, this.prompt.settings.include_stop_str_in_output);
  }

  /** The version that sampled the last token. */
  get weightVersion(): string {
    return this.versions.at(-1)?.version ?? '';
  }

  /** Takes tokens until the record finishes, and drops the rest. */
  append(update: v1.SequenceUpdate, weightVersion: string): void {
    const { tokenIds, logprobs, topLogprobs, finishReason } = update;
    if (this.prompt.logprobs !== undefined && logprobs.length !== tokenIds.length) {
      throw new Error(`A worker sent ${tokenIds.length} tokens with ${logprobs.length} logprobs`);
    }
    for (let offset = 0; offset < tokenIds.length && !this.finish; offset++) {
      if (this.prompt.logprobs !== undefined) this.logprobs.push(finite(logprobs[offset] as number));
      if (this.prompt.logprobs) this.alternatives.push(topLogprobs[offset] ?? { tokenIds: [], logprobs: [] });
      this.stamp(weightVersion).end++;
      this.push(tokenIds[offset] as number);
    }
    if (this.finish || !finishReason) return;
    if (this.ids.length === 0) this.stamp(weightVersion);
    const { stop, length } = finishReasons;
    this.end(finishReason === stop ? 'stop' : finishReason === length ? 'length' : 'abort', null);
  }

  private stamp(version: string): VersionSpan {
    const last = this.versions.at(-1);
    if (last?.version === version) return last;
    const span = { version, start: this.ids.length, end: this.ids.length };
    this.versions.push(span);
    return span;
  }

  private push(id: number): void {
    const { settings, markers } = this.prompt;
    const token = this.vocabulary.token(id);
    const stops = this.stopTokens.has(id);
    const skipped =
      (stops && !settings.include_stop_str_in_output) ||
      (token.special && settings.skip_special_tokens && !markers.includes(token.text));
    const text = skipped ? '' : this.detokenizer.push(token);
    this.ids.push(id);
    this.textEnds.push((this.textEnds.at(-1) ?? 0) + countCodePoints(text));
    this.released.push(this.stopStrings.push(text, this.ids.length > settings.min_tokens));

    if (this.stopStrings.matched !== undefined) this.finish = { reason: 'stop', matched: this.stopStrings.matched };
    else if (stops) this.end('stop', id);
    else if (this.ids.length >= settings.max_tokens) this.end('length', null);
  }

  private end(reason: Finish['reason'], matched: number | null): void {
    this.tail = this.stopStrings.flush() + this.detokenizer.flush();
    this.finish = { reason, matched };
  }
}
