import { type Alternatives, type Cells, givenAt, logprobCells } from '../../../proto/columns.js';
import { v1 } from '../../../proto/contract.js';
import type { Numbers } from '../../../proto/npy.js';
import { Refusal } from '../../ground/refusal.js';
import type { CallOptions } from './engine-client.js';
import type { Stage } from './logprob-kinds.js';

/** One HTTP request's worth of a sequence. Tokens that were sampled earlier have become part of its prompt. */
export interface Leg {
  submission: v1.Submission;
  inputIds: number[];
  maxTokens: number;
  minTokens: number;
  seed?: number;
  /** The whole output, in place of the draws. */
  forcedIds?: number[];
  /** Asks for the routed experts of the positions from this one on. */
  routesFrom?: number;
  cacheSalt?: string;
  /** The engine's name for the adapter. */
  adapter?: string;
  /** Whether the model's EOS tokens are all among the stop tokens. */
  stopsAtEos: boolean;
  call: CallOptions;
}

export interface TokenScores {
  logprob?: number;
  /** Pairs of a token and its logprob, in any order, and maybe more than were asked for. */
  alternatives?: [number, number][];
  /** One for each of the sampling's given tokens. */
  given?: number[];
  /** 1 for the most likely token. */
  rank?: number;
}

/** The tokens that one was drawn among. Its logprob, and theirs if they were asked for, are renormalised over them. */
export interface SamplingMask {
  ids: number[];
  logprob?: number;
  logprobs?: number[];
}

export interface SampledToken extends TokenScores {
  id: number;
  mask?: SamplingMask;
}

export interface VersionSpan {
  version: string;
  start: number;
  end: number;
}

export interface Chunk {
  tokens: SampledToken[];
  cachedTokens?: number;
  /** The engine's own word, such as "stop", "length" or "abort". */
  finish?: string;
  /** The engine's label for its weights as of this chunk, if it says. */
  label?: string;
  /** In the last chunk, the labels under which all of the request's tokens were sampled. */
  spans?: VersionSpan[];
  /** In the last chunk, the routed experts of the positions from `Leg.routesFrom` to the last but one, row-major. */
  routes?: Numbers;
}

/** How to speak to one kind of engine. */
export interface EngineDialect {
  /** How many tokens of its context the engine keeps for itself. */
  readonly reservedTokens: number;
  /** The longest prompt that it takes, where that is less than its context. */
  readonly longestPrompt?: number;
  /** A route that answers for as long as the engine is alive, also while it is paused. */
  readonly aliveRoute: string;
  readonly adapters: {
    /** What comes before /load_lora_adapter and /unload_lora_adapter. */
    routes: string;
    /** Whether they need the engine's admin key. */
    admin: boolean;
    /** What the engine must be started with. */
    needs: string;
    /** The fields of adapter_config.json that it would pass over. */
    ignores: ('use_rslora' | 'rank_pattern' | 'alpha_pattern')[];
    /** Matches its answer to a request for an adapter that it lacks. */
    unknown: RegExp;
  };
  /** Requests without a seed all draw the same numbers. */
  readonly needsSeeds?: boolean;
  /**
   * It sends a mask with every token. So a greedy draw is one with a top-k of 1, whose logprob says nothing, and a token
   * without filters costs a list of the whole vocabulary.
   */
  readonly masksAll?: boolean;
  /** It obeys `Leg.forcedIds`. */
  readonly forcesTokens?: boolean;
  /** It gives the logprobs of given tokens. */
  readonly scoresGiven: boolean;
  /** One request can have both the best tokens' logprobs and those of given tokens. */
  readonly listsBesideGiven?: boolean;
  /** `score` computes only the positions that it scores, if the cache has the others. */
  readonly scoresFromCache?: boolean;
  /** The longest input of `score`, where that is less than the context. */
  readonly longestScored?: number;
  /** The stages that a draw's logprobs have been through. */
  stagesOf(sampling: v1.Sampling): Stage[];
  /** Throws a `Refusal` for what the engine cannot do, or would do with another meaning. */
  check(submission: v1.Submission, scoresPrompt: boolean): void;
  generate(leg: Leg): AsyncIterable<Chunk>;
  /** The raw logprobs of the leg's input from a position on, with the lists that the sampling wants for a prompt. */
  score(leg: Leg, from: number): Promise<TokenScores[]>;
}

export const WITHOUT_ROUTES = 'unless its engine runs with --enable-return-routed-experts';

/** Returns a function that refuses a request field when a condition holds. */
export function refuser(engine: string) {
  return (condition: boolean, param: string, detail = '') => {
    if (condition) throw new Refusal(`A ${engine} worker does not support ${param}${detail && ` ${detail}`}.`, param);
  };
}

/** The candidates of each position that is scored, if the request has any. */
export function candidateRows({ submission, inputIds }: Leg, from: number): number[][] | undefined {
  if (submission.sampling.candidateWidth === 0) return undefined;
  return Array.from({ length: inputIds.length - from }, (_, row) => givenAt(submission, from + row));
}

export function withSampling(submission: v1.Submission, changes: v1.Sampling.$Properties): v1.Submission {
  return new v1.Submission({ ...submission, sampling: new v1.Sampling({ ...submission.sampling, ...changes }) });
}

/** False for null, and for the -9999 that vLLM writes in place of minus infinity and NaN. */
export function isLogprob(value: number | undefined): value is number {
  return Number.isFinite(value) && (value as number) > -9999;
}

export const possible = (logprob: number | undefined) => (isLogprob(logprob) ? logprob : -Infinity);

/** The best `count` alternatives, without masked tokens. */
export function topLogprobs(alternatives: [number, number][], count: number): Alternatives {
  const possible = [...new Map(alternatives)].filter(([, logprob]) => isLogprob(logprob));
  const best = possible.sort((a, b) => b[1] - a[1]).slice(0, count);
  return { tokenIds: best.map(([id]) => id), logprobs: best.map(([, logprob]) => logprob) };
}

/** A token's logprob, its `count` best alternatives and its given tokens' logprobs. */
export function cellsOf({ logprob, alternatives = [], given }: TokenScores, count: number): Cells {
  return logprobCells(possible(logprob), { ...topLogprobs(alternatives, count), givenLogprobs: given?.map(possible) });
}

/** The sampling fields that both engines spell alike. */
export function commonParameters({ sampling }: v1.Submission) {
  const biases = sampling.logitBias.map(({ tokenId, bias }) => [tokenId, bias]);
  return {
    temperature: sampling.temperature,
    top_p: sampling.topP,
    top_k: sampling.topK || -1,
    min_p: sampling.minP,
    presence_penalty: sampling.presencePenalty,
    frequency_penalty: sampling.frequencyPenalty,
    repetition_penalty: sampling.repetitionPenalty,
    stop_token_ids: sampling.stopTokenIds,
    logit_bias: biases.length > 0 ? Object.fromEntries(biases) : undefined,
  };
}
