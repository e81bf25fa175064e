// A kind of logprob is the stages of sampling that lie between the model's logits and it.
import { v1 } from '../../../proto/contract.js';

/** `adjustments` are masks, biases and penalties. */
export type Stage = 'adjustments' | 'temperature' | 'filters';
export type Mode = 'raw' | 'tempered' | 'processed';

export const stagesByMode: Record<Mode, Stage[]> = {
  raw: [],
  tempered: ['temperature'],
  processed: ['adjustments', 'temperature', 'filters'],
};

/** Undefined if no logprobs are wanted. */
export function modeOf({ logprobs, logprobsMode }: v1.Sampling): Mode | undefined {
  if (logprobs === null) return undefined;
  if (logprobsMode === v1.LogprobsMode.LOGPROBS_MODE_RAW) return 'raw';
  return logprobsMode === v1.LogprobsMode.LOGPROBS_MODE_TEMPERED ? 'tempered' : 'processed';
}

export function stagesUsed({ sampling, grammar }: v1.Submission): Record<Stage, boolean> {
  const { temperature, presencePenalty, frequencyPenalty, repetitionPenalty, logitBias, allowedTokenIds } = sampling;
  const penalized = presencePenalty !== 0 || frequencyPenalty !== 0 || repetitionPenalty !== 1;
  const masked = Boolean(grammar) || allowedTokenIds.length > 0 || sampling.minTokens > 0;
  return {
    adjustments: penalized || masked || logitBias.length > 0,
    temperature: temperature !== 0 && temperature !== 1,
    filters: temperature !== 0 && (sampling.topK > 0 || sampling.topP < 1 || sampling.minP > 0),
  };
}

/** Whether two kinds are the same numbers, as they differ only in stages that the submission does not use. */
export function sameLogprobs(submission: v1.Submission, one: Stage[], other: Stage[]): boolean {
  const used = stagesUsed(submission);
  return stagesByMode.processed.every((stage) => !used[stage] || one.includes(stage) === other.includes(stage));
}
