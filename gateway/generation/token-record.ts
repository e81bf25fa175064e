import { v1 } from '../../proto/contract.js';
import type { Vocabulary } from '../../tokenizer/vocabulary.js';
import { AlternativesList, finite } from './alternatives.js';
import { OutputText } from './output-text.js';
import type { Prompt, PromptRecord } from './prompt-record.js';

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
  /** With an adapter, `version` is its label, and this is that of the weights under it. */
  adapter?: string;
  base_version?: string;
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
  /** Shorter than the others if a worker did not send them. */
  private readonly rawLogprobs: number[] = [];
  readonly alternatives: AlternativesList;
  readonly versions: VersionSpan[] = [];
  finish: Finish | undefined;
  readonly prompt: Prompt;
  private readonly output: OutputText;
  private span: VersionSpan | undefined;
  // Copied out of the prompt, because every token reads them.
  private readonly budget: number;
  private readonly wantedLogprobs: number | undefined;
  private readonly wantsAlternatives: boolean;
  private readonly adapter: string | undefined;
  private readonly hasStopStrings: boolean;

  /** `index` is its place among the request's choices. */
  constructor(
    readonly index: number,
    readonly input: PromptRecord,
    private readonly stopTokens: ReadonlySet<number>,
    vocabulary: Vocabulary,
  ) {
    this.prompt = input.prompt;
    this.output = new OutputText(this.prompt, stopTokens, vocabulary);
    this.budget = this.prompt.settings.max_tokens;
    this.wantedLogprobs = this.prompt.logprobs;
    this.alternatives = new AlternativesList(this.prompt.logprobs ?? 0, this.prompt.given.length);
    this.wantsAlternatives = this.alternatives.wanted;
    this.adapter = this.prompt.settings.lora_path;
    this.hasStopStrings = this.prompt.settings.stop.length > 0;
  }

  /** Tokens are decoded when the text is asked for, which without streaming is once. */
  get text(): OutputText {
    return this.output.catchUp(this.ids);
  }

  /** Once it has finished. */
  get wholeText(): string {
    return this.output.whole(this.ids);
  }

  /** The model's own logprobs, if they are known. */
  get raw(): number[] | undefined {
    if (!this.prompt.reshaped) return this.logprobs;
    return this.rawLogprobs.length === this.ids.length ? this.rawLogprobs : undefined;
  }

  /** The version that sampled the last token. */
  get weightVersion(): string {
    return this.span?.version ?? '';
  }

  /** Takes tokens until the record finishes, and drops the rest. */
  append(update: v1.SequenceUpdate, weightVersion: string): void {
    const { tokenIds, logprobs, rawLogprobs, topLogprobs, finishReason, adapterVersion } = update;
    if (this.adapter && !adapterVersion && tokenIds.length > 0) throw new Error('A worker ignored the adapter');
    if (this.wantedLogprobs !== undefined && logprobs.length !== tokenIds.length) {
      throw new Error(`A worker sent ${tokenIds.length} tokens with ${logprobs.length} logprobs`);
    }
    for (let offset = 0; offset < tokenIds.length && !this.finish; offset++) {
      if (this.wantedLogprobs !== undefined) this.logprobs.push(finite(logprobs[offset] as number));
      if (offset < rawLogprobs.length) this.rawLogprobs.push(finite(rawLogprobs[offset] as number));
      if (this.wantsAlternatives) this.alternatives.push(topLogprobs[offset]);
      this.stamp(weightVersion, adapterVersion).end++;
      this.push(tokenIds[offset] as number);
    }
    if (this.finish || !finishReason) return;
    if (this.ids.length === 0) this.stamp(weightVersion, adapterVersion);
    const { stop, length } = finishReasons;
    this.finish = {
      reason: finishReason === stop ? 'stop' : finishReason === length ? 'length' : 'abort',
      matched: null,
    };
  }

  private stamp(weightVersion: string, adapterVersion: string): VersionSpan {
    const { adapter } = this;
    const [version, base] = adapter ? [adapterVersion, weightVersion] : [weightVersion, undefined];
    if (this.span?.version !== version || this.span.base_version !== base) {
      this.span = {
        version,
        start: this.ids.length,
        end: this.ids.length,
        ...(adapter && { adapter, base_version: base }),
      };
      this.versions.push(this.span);
    }
    return this.span;
  }

  private push(id: number): void {
    this.ids.push(id);
    const stopString = this.hasStopStrings ? this.text.matchedStop : undefined;
    if (stopString !== undefined || this.stopTokens.has(id))
      this.finish = { reason: 'stop', matched: stopString ?? id };
    else if (this.ids.length >= this.budget) this.finish = { reason: 'length', matched: null };
  }
}
