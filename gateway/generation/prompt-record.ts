import type { v1 } from '../../proto/contract.js';
import { ApiError } from '../ground/errors.js';
import type { Settings } from './settings/settings.js';
import type { Grammar } from './settings/structured-output.js';

/** One prompt of a request, and all that was resolved for its choices. */
export interface Prompt {
  requestId: string;
  ids: number[];
  settings: Settings;
  /** The choice index of its first choice, which goes into the random draw. */
  firstChoice: number;
  n: number;
  /** How many alternatives come with each output token's logprob, if logprobs are wanted. */
  logprobs: number | undefined;
  /** Tokens whose logprobs come with every logprob and score, and whether they are listed as its alternatives. */
  given: number[];
  listsGiven: boolean;
  /** Its logprobs differ from the model's own. */
  reshaped: boolean;
  /** The ID of its exchange in a session, which wants raw logprobs too, and can abort it. */
  exchangeId: string | undefined;
  /** Scores are wanted from this position on, each with this many alternatives. */
  scoring: { from: number; top: number } | undefined;
  grammar: Grammar | undefined;
  /** Special tokens whose text a parser needs, even where such tokens are skipped. */
  markers: readonly string[];
  priority: number;
  cacheSalt: string;
}

export interface Alternatives {
  tokenIds: number[];
  logprobs: number[];
  givenLogprobs?: number[];
}

export interface Score {
  logprob: number;
  rank: number;
  top: Alternatives | undefined;
}

/** JSON has no infinity, so a token that could not have been drawn gets OpenAI's stand-in. */
export function finite(logprob: number): number {
  if (Number.isNaN(logprob)) throw new Error('A worker sent NaN as a logprob');
  return Number.isFinite(logprob) ? logprob : -9999;
}

/** What a worker sent beside one logprob. */
export function alternativesOf({ given }: Prompt, top: Alternatives | undefined): Alternatives | undefined {
  if (given.length === 0) return top;
  if (top?.givenLogprobs?.length === given.length)
    return { tokenIds: top.tokenIds, logprobs: top.logprobs, givenLogprobs: top.givenLogprobs.map(finite) };
  throw new ApiError('invalid', 'This worker cannot score given tokens. Upgrade it.', 'logprob_token_ids');
}

/** What the model made of a prompt. Its first choice supplies it. */
export class PromptRecord {
  cachedTokens = 0;
  /** Whether the rest is final. */
  settled = false;
  private readonly received: Score[] = [];

  constructor(readonly prompt: Prompt) {}

  /** Where scoring starts, while scores are still owed. */
  get scoreFrom(): number | undefined {
    const { scoring, ids } = this.prompt;
    return scoring && !this.settled && scoring.from < ids.length ? scoring.from : undefined;
  }

  /** The scores from `scoring.from` on. Undefined if none were wanted, or an abort cut them short. */
  get scores(): Score[] | undefined {
    const { scoring, ids } = this.prompt;
    return scoring && scoring.from + this.received.length >= ids.length ? this.received : undefined;
  }

  update({ cachedTokens, promptScores, tokenIds, finishReason }: v1.SequenceUpdate): void {
    if (this.settled) return;
    this.cachedTokens = cachedTokens ?? this.cachedTokens;
    if (promptScores && this.prompt.scoring) {
      const { start, logprobs, ranks, topLogprobs } = promptScores;
      this.received.length = Math.min(this.received.length, start - this.prompt.scoring.from);
      logprobs.forEach((logprob, index) => {
        this.received.push({
          logprob: finite(logprob),
          rank: ranks[index] as number,
          top: alternativesOf(this.prompt, topLogprobs[index]),
        });
      });
    }
    this.settled = tokenIds.length > 0 || Boolean(finishReason);
  }
}
