import type { v1 } from '../../proto/contract.js';
import { type Alternatives, AlternativesList, finite } from './alternatives.js';
import type { ColumnModes } from './settings/logprobs-modes.js';
import type { Settings } from './settings/settings.js';
import type { Grammar } from './settings/structured-output.js';

/** One prompt of a request, and all that was resolved for its choices. */
export interface Prompt {
  requestId: string;
  ids: number[];
  settings: Settings;
  /** The client gave no seed. */
  seedDrawn: boolean;
  /** The choice index of its first choice, which goes into the random draw. */
  firstChoice: number;
  n: number;
  /** How many alternatives come with each output token's logprob, if logprobs are wanted. */
  logprobs: number | undefined;
  /** Tokens whose logprobs come with every logprob and score, and whether they are listed as its alternatives. */
  given: number[];
  listsGiven: boolean;
  modes: ColumnModes;
  returnsLossMask: boolean;
  /** The ID of its exchange in a session, which wants every column, and can abort it. */
  exchangeId: string | undefined;
  /** Scores are wanted from this position on, each with this many alternatives. */
  scoring: { from: number; top: number } | undefined;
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

/** The scores of a run of prompt tokens. */
export class ScoreList {
  private readonly logprobs: number[] = [];
  private readonly ranks: number[] = [];
  private readonly tops: AlternativesList;

  constructor({ scoring, given }: Prompt) {
    this.tops = new AlternativesList(scoring?.top ?? 0, given.length);
  }

  get length(): number {
    return this.logprobs.length;
  }

  /** These take the place of all from `start` on. */
  set(start: number, { logprobs, ranks, topLogprobs }: v1.PromptScores): void {
    for (const list of [this.logprobs, this.ranks, this.tops]) list.length = Math.min(list.length, start);
    for (const [index, logprob] of logprobs.entries()) {
      this.logprobs.push(finite(logprob));
      this.ranks.push(ranks[index] as number);
      if (this.tops.wanted) this.tops.push(topLogprobs[index]);
    }
  }

  logprob(index: number): number | undefined {
    return this.logprobs[index];
  }

  get(index: number): Score | undefined {
    const logprob = this.logprobs[index];
    return logprob === undefined
      ? undefined
      : { logprob, rank: this.ranks[index] as number, top: this.tops.get(index) };
  }

  toArray(): Score[] {
    return this.logprobs.map((_, index) => this.get(index) as Score);
  }
}

/** What the model made of a prompt. Its first choice supplies it. */
export class PromptRecord {
  cachedTokens = 0;
  /** Whether the rest is final. */
  settled = false;
  private readonly received: ScoreList | undefined;

  constructor(readonly prompt: Prompt) {
    this.received = prompt.scoring && new ScoreList(prompt);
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

  update({ cachedTokens, promptScores, tokenIds, finishReason }: v1.SequenceUpdate): void {
    if (this.settled) return;
    const { scoring } = this.prompt;
    this.cachedTokens = cachedTokens ?? this.cachedTokens;
    if (promptScores && scoring) this.received?.set(promptScores.start - scoring.from, promptScores);
    this.settled = tokenIds.length > 0 || Boolean(finishReason);
  }
}
