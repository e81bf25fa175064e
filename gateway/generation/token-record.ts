import { type Alternatives, Column, Columns, outputColumns } from '../../proto/columns.js';
import { v1 } from '../../proto/contract.js';
import type { Vocabulary } from '../../tokenizer/vocabulary.js';
import { OutputText } from './output-text.js';
import type { Prompt, PromptRecord } from './prompt-record.js';
import { receiveColumns, settleColumn } from './receive-columns.js';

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
  /** The name of a snapshot, or of a model other than the gateway's first. */
  model?: string;
  /** With an adapter, `version` is its label, and this is that of the weights under it. */
  adapter?: string;
  base_version?: string;
  /** The oldest versions whose keys and values the tokens read, where those are not the weights that sampled them. */
  context_version?: string;
  base_context_version?: string;
}

/** The weights behind some tokens. */
export type Weights = Pick<VersionSpan, 'version' | 'model' | 'adapter' | 'base_version'>;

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
  /** Those that were asked for, less any optional one that a worker has left out. Output columns end where the IDs do. */
  readonly columns: Columns;
  readonly versions: VersionSpan[] = [];
  finish: Finish | undefined;
  readonly prompt: Prompt;
  private readonly output: OutputText;
  private span: VersionSpan | undefined;
  // Copied out of the prompt, because every token reads them.
  private readonly budget: number;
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
    const { alternatives, given, columns, replay } = this.prompt;
    this.columns = new Columns(outputColumns({ logprobs: alternatives, givenTokenIds: given, columns }));
    if (replay.recordsRoutesFrom !== undefined) {
      this.columns.add(new Column('routed_experts', replay.recordsRoutesFrom, replay.routesShape));
    }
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

  /** In the reply's mode, if logprobs were asked for. */
  logprob(position: number): number {
    return this.columns.get('logprobs')?.at(position) as number;
  }

  alternatives(position: number): Alternatives | undefined {
    return this.columns.alternatives(position);
  }

  /** The logprobs of another mode, if they are known. Those that must be equal are one column. */
  logprobsIn(mode: 'raw' | 'tempered'): Column | undefined {
    const { modes } = this.prompt;
    if (modes[mode] === modes.logprobs) return this.columns.get('logprobs');
    return this.columns.get(modes[mode] === 'raw' ? 'raw_logprobs' : 'tempered_logprobs');
  }

  /** The loss mask of the positions from `start` up to `end`, if the reply is to have it. */
  lossMask(start = 0, end = this.ids.length): number[] | undefined {
    return this.prompt.returnsLossMask ? this.columns.get('loss_mask')?.list(start, end) : undefined;
  }

  /** The version that sampled the last token. */
  get weightVersion(): string {
    return this.span?.version ?? '';
  }

  /** Takes tokens until the record finishes, and drops the rest. */
  append(update: v1.SequenceUpdate, weightVersion: string): void {
    const { tokenIds, finishReason, adapterVersion } = update;
    if (this.adapter && !adapterVersion && tokenIds.length > 0) throw new Error('A worker ignored the adapter');
    const { columns, ids } = this;
    if (columns.size > 0) {
      receiveColumns(columns, update.columns);
      this.settleColumns(ids.length + tokenIds.length);
    }
    for (let offset = 0; offset < tokenIds.length && !this.finish; offset++) {
      this.stamp(weightVersion, update).end++;
      this.push(tokenIds[offset] as number);
    }
    if (!this.finish && finishReason) {
      if (ids.length === 0) this.stamp(weightVersion, update);
      const { stop, length } = finishReasons;
      const reason = finishReason === stop ? 'stop' : finishReason === length ? 'length' : 'abort';
      this.finish = { reason, matched: null };
    }
    if (this.finish) this.settleColumns(ids.length);
  }

  /** Makes the columns fit an output of this length. Rows that a worker has sent ahead stay until the finish. */
  private settleColumns(tokens: number): void {
    const { columns, finish } = this;
    const promptRead = tokens > 0 || (finish && finish.reason !== 'abort');
    const inputEnd = this.prompt.ids.length + tokens - 1;
    for (const column of columns.values()) {
      if (column.declared.positions === 'output') settleColumn(columns, column, tokens);
      else if (promptRead && (finish || column.end < inputEnd)) settleColumn(columns, column, inputEnd);
    }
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
      ...(this.input.sampler && { model: this.input.sampler }),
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
