import { type Alternatives, type ColumnName, Columns, scoreColumns } from '../../proto/columns.js';
import type { v1 } from '../../proto/contract.js';
import type { PromptImages } from '../resources/text/images/image-tokens.js';
import { receiveColumns, settleColumn } from './receive-columns.js';
import type { Guard } from './settings/guard.js';
import type { ColumnModes } from './settings/logprobs-modes.js';
import type { Replay } from './settings/replay.js';
import type { Settings } from './settings/settings.js';
import type { Grammar } from './settings/structured-output.js';

/** One prompt of a request, and all that was resolved for its choices. */
export interface Prompt {
  requestId: string;
  ids: number[];
  images: PromptImages | undefined;
  settings: Settings;
  guard: Guard | undefined;
  /** The client gave no seed. */
  seedDrawn: boolean;
  /** The choice index of its first choice, which goes into the random draw. */
  firstChoice: number;
  n: number;
  /** How many alternatives come with each output token's logprob, if logprobs are wanted. */
  logprobs: number | undefined;
  /** How many of them the record has, as a session's trainer may want more than the reply does. */
  alternatives: number | undefined;
  /** Tokens whose logprobs come with every logprob and score, and whether they are listed as its alternatives. */
  given: number[];
  listsGiven: boolean;
  modes: ColumnModes;
  /** As in `Sampling`. */
  columns: ColumnName[];
  returnsLossMask: boolean;
  replay: Replay;
  /** The ID of its exchange in a session, which wants every column, and can abort it. */
  exchangeId: string | undefined;
  /** Scores are wanted from this position on, each with this many alternatives and with its row of candidates. */
  scoring: { from: number; top: number; candidates?: { ids: number[]; width: number } } | undefined;
  grammar: Grammar | undefined;
  /** Special tokens whose text a parser needs, even where such tokens are skipped. */
  markers: readonly string[];
  priority: number;
  cacheSalt: string;
}

export interface Score {
  logprob: number;
  rank: number;
  top: Alternatives | undefined;
}

/** The scores of a run of prompt tokens. An index counts from the first of them. */
export class ScoreList {
  /** By position in the prompt. */
  readonly columns: Columns;

  constructor(
    private readonly from: number,
    names: ColumnName[],
  ) {
    this.columns = new Columns(names, from);
  }

  get length(): number {
    return (this.columns.get('logprobs')?.end ?? this.from) - this.from;
  }

  /** These take the place of all from their start on. */
  set({ start, columns: messages }: v1.PromptScores): void {
    const { columns } = this;
    for (const column of columns.values()) column.truncate(start);
    receiveColumns(columns, messages);
    for (const column of columns.values()) settleColumn(columns, column, this.from + this.length);
  }

  logprob(index: number): number | undefined {
    return this.columns.get('logprobs')?.at(this.from + index);
  }

  get(index: number): Score | undefined {
    const logprob = this.logprob(index);
    if (logprob === undefined) return undefined;
    const position = this.from + index;
    return { logprob, rank: this.columns.get('ranks')?.at(position) ?? 0, top: this.columns.alternatives(position) };
  }
}

/** What the model made of a prompt. Its first choice supplies it. */
export class PromptRecord {
  cachedTokens = 0;
  /** Whether the rest is final. */
  settled = false;
  /** The weights behind all of its scores. A worker whose weights change scores it again from the start. */
  scoredBy: { weight_version: string; model?: string; adapter?: string; base_version?: string } | undefined;
  private readonly received: ScoreList | undefined;

  /** `sampler` is as in `Model`. */
  constructor(
    readonly prompt: Prompt,
    readonly sampler?: string,
  ) {
    const { scoring, given } = prompt;
    const asked = { promptLogprobs: scoring?.top, givenTokenIds: given, candidateWidth: scoring?.candidates?.width };
    this.received = scoring && new ScoreList(scoring.from, scoreColumns(asked));
  }

  /** Where scoring starts, while scores are still owed. */
  get scoreFrom(): number | undefined {
    const { scoring, ids } = this.prompt;
    return scoring && !this.settled && scoring.from < ids.length ? scoring.from : undefined;
  }

  /** The scores from `scoring.from` on. Undefined if none were wanted, or an abort cut them short. */
  get scores(): ScoreList | undefined {
    const { scoring, ids } = this.prompt;
    return scoring && scoring.from + (this.received?.length ?? 0) >= ids.length ? this.received : undefined;
  }

  update(update: v1.SequenceUpdate, weightVersion: string): void {
    if (this.settled) return;
    const { cachedTokens, promptScores, tokenIds, finishReason, adapterVersion } = update;
    this.cachedTokens = cachedTokens ?? this.cachedTokens;
    if (promptScores) this.received?.set(promptScores);
    if (this.received && (promptScores || !this.scoredBy)) {
      const adapter = this.prompt.settings.lora_path;
      if (adapter && !adapterVersion && promptScores) throw new Error('A worker ignored the adapter');
      this.scoredBy = adapter
        ? { weight_version: adapterVersion, adapter, base_version: weightVersion }
        : { weight_version: weightVersion };
      if (this.sampler) this.scoredBy.model = this.sampler;
    }
    this.settled = tokenIds.length > 0 || Boolean(finishReason);
  }
}
