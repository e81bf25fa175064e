import { v1 } from '../../proto/contract.js';
import { Refusal } from '../refusal.js';
import type { CallOptions } from './engine-client.js';

/** One HTTP request's worth of a sequence. Tokens that were sampled earlier have become part of its prompt. */
export interface Leg {
  submission: v1.Submission;
  inputIds: number[];
  maxTokens: number;
  minTokens: number;
  seed: number;
  cacheSalt?: string;
  /** The engine's name for the adapter. */
  adapter?: string;
  /** Whether the model's EOS tokens are all among the stop tokens. */
  stopsAtEos: boolean;
  call: CallOptions;
}

export interface SampledToken {
  id: number;
  logprob?: number;
  /** Pairs of a token and its logprob, in any order, and maybe more than were asked for. */
  alternatives?: [number, number][];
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
  /** Throws a `Refusal` for what the engine cannot do, or would do with another meaning. */
  check(submission: v1.Submission): void;
  generate(leg: Leg): AsyncIterable<Chunk>;
  /** Scores the prompt from a position on. Absent if the engine cannot. */
  score?(leg: Leg, from: number): Promise<v1.PromptScores.$Properties>;
}

/** Returns a function that refuses a request field when a condition holds. */
export function refuser(engine: string) {
  return (condition: boolean, param: string, detail = '') => {
    if (condition) throw new Refusal(`A ${engine} worker does not support ${param}${detail && ` ${detail}`}.`, param);
  };
}

/** The stages of sampling that can lie between the model's logits and a logprob. */
export type Stage = 'adjustments' | 'temperature' | 'filters';

export const stagesByMode: Record<'raw' | 'tempered' | 'processed', Stage[]> = {
  raw: [],
  tempered: ['temperature'],
  processed: ['adjustments', 'temperature', 'filters'],
};

export function modeOf({ logprobsMode }: v1.Sampling): keyof typeof stagesByMode {
  if (logprobsMode === v1.LogprobsMode.LOGPROBS_MODE_RAW) return 'raw';
  return logprobsMode === v1.LogprobsMode.LOGPROBS_MODE_TEMPERED ? 'tempered' : 'processed';
}

/** Whether two kinds of logprob are the same numbers, as they differ only in stages that the request does not use. */
export function sameLogprobs({ sampling, grammar }: v1.Submission, one: Stage[], other: Stage[]): boolean {
  const { temperature, presencePenalty, frequencyPenalty, repetitionPenalty, logitBias, allowedTokenIds } = sampling;
  const penalized = presencePenalty !== 0 || frequencyPenalty !== 0 || repetitionPenalty !== 1;
  const masked = Boolean(grammar) || allowedTokenIds.length > 0 || sampling.minTokens > 0;
  const used = {
    adjustments: penalized || masked || logitBias.length > 0,
    temperature: temperature !== 0 && temperature !== 1,
    filters: temperature !== 0 && (sampling.topK > 0 || sampling.topP < 1 || sampling.minP > 0),
  };
  return stagesByMode.processed.every((stage) => !used[stage] || one.includes(stage) === other.includes(stage));
}

/** False for null, and for the -9999 that vLLM writes in place of minus infinity and NaN. */
export function isLogprob(value: number | undefined): value is number {
  return Number.isFinite(value) && (value as number) > -9999;
}

/** The best `count` alternatives, without masked tokens. */
export function topLogprobs(alternatives: [number, number][], count: number): v1.TopLogprobs.$Properties {
  const possible = [...new Map(alternatives)].filter(([, logprob]) => isLogprob(logprob));
  const best = possible.sort((a, b) => b[1] - a[1]).slice(0, count);
  return { tokenIds: best.map(([id]) => id), logprobs: best.map(([, logprob]) => logprob) };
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
