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
  /** The oldest versions whose keys and values the tokens read, where those are not the weights that sampled them. */
  context_version?: string;
  base_context_version?: string;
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
  /** Logprobs of other modes than the reply's. They are shorter than the IDs if a worker did not send them. */
  private readonly others = { raw: [] as number[], tempered: [] as number[] };
  /** The positions at which the policy had no choice, in order, if they were asked for. */
  readonly forcedPositions: number[] = [];
  readonly alternatives: AlternativesList;
  readonly versions: VersionSpan[] = [];
  finish: Finish | undefined;
  readonly prompt: Prompt;
  private readonly output: OutputText;
  private span: VersionSpan | undefined;
  // Copied out of the prompt, because every token reads them.
  private readonly budget: number;
  private readonly forcedByRequest: number;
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
    this.forcedByRequest = this.prompt.settings.forced_token_ids?.length ?? 0;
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

  /** These logprobs, if they are known. Columns that must be equal are one list. */
  column(name: 'raw' | 'tempered'): number[] | undefined {
    const { modes } = this.prompt;
    if (modes[name] === modes.logprobs) return this.logprobs;
    const values = this.others[modes[name] === 'raw' ? 'raw' : name];
    return values.length === this.ids.length ? values : undefined;
  }

  /** The loss mask of the positions from `start` up to `end`, if the reply is to have it. */
  lossMask(start = 0, end = this.ids.length): number[] | undefined {
    if (!this.prompt.returnsLossMask) return undefined;
    const mask = Array<number>(end - start).fill(1);
    const forced = this.forcedPositions.slice(this.forcedPositions.findLastIndex((position) => position < start) + 1);
    for (const position of forced) if (position < end) mask[position - start] = 0;
    return mask;
  }

  /** The version that sampled the last token. */
  get weightVersion(): string {
    return this.span?.version ?? '';
  }

  /** Takes tokens until the record finishes, and drops the rest. */
  append(update: v1.SequenceUpdate, weightVersion: string): void {
    const { tokenIds, logprobs, rawLogprobs, temperedLogprobs, topLogprobs, finishReason, adapterVersion } = update;
    if (this.adapter && !adapterVersion && tokenIds.length > 0) throw new Error('A worker ignored the adapter');
    if (this.wantedLogprobs !== undefined && logprobs.length !== tokenIds.length) {
      throw new Error(`A worker sent ${tokenIds.length} tokens with ${logprobs.length} logprobs`);
    }
    const forced = update.forcedPositions.length > 0 ? new Set(update.forcedPositions) : undefined;
    for (let offset = 0; offset < tokenIds.length && !this.finish; offset++) {
      if (this.wantedLogprobs !== undefined) this.logprobs.push(finite(logprobs[offset] as number));
      if (offset < rawLogprobs.length) this.others.raw.push(finite(rawLogprobs[offset] as number));
      if (offset < temperedLogprobs.length) this.others.tempered.push(finite(temperedLogprobs[offset] as number));
      if (this.wantsAlternatives) this.alternatives.push(topLogprobs[offset]);
      if (this.ids.length < this.forcedByRequest || forced?.has(this.ids.length))
        this.forcedPositions.push(this.ids.length);
      this.stamp(weightVersion, update).end++;
      this.push(tokenIds[offset] as number);
    }
    if (this.finish || !finishReason) return;
    if (this.ids.length === 0) this.stamp(weightVersion, update);
    const { stop, length } = finishReasons;
    this.finish = {
      reason: finishReason === stop ? 'stop' : finishReason === length ? 'length' : 'abort',
      matched: null,
    };
  }

  private stamp(weightVersion: string, update: v1.SequenceUpdate): VersionSpan {
    const { adapter, span } = this;
    const version = adapter ? update.adapterVersion : weightVersion;
    const base = adapter ? weightVersion : undefined;
    const context = (adapter ? update.adapterContextVersion : update.contextVersion) || undefined;
    const baseContext = (adapter && update.contextVersion) || undefined;
    const sameWeights = span?.version === version && span.base_version === base;
    if (sameWeights && span.context_version === context && span.base_context_version === baseContext) return span;
    this.span = {
      version,
      start: this.ids.length,
      end: this.ids.length,
      ...(adapter && { adapter, base_version: base }),
      ...(context && { context_version: context }),
      ...(baseContext && { base_context_version: baseContext }),
    };
    this.versions.push(this.span);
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
