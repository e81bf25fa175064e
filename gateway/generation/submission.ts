import Long from 'long';
import { v1 } from '../../proto/contract.js';
import type { Job } from '../resources/pool/job.js';
import type { ReasoningFormat } from '../resources/text/reasoning-formats.js';
import type { Prompt } from './prompt-record.js';

type Scalar = string | number | boolean;

const logprobsModes = {
  processed: v1.LogprobsMode.LOGPROBS_MODE_PROCESSED,
  tempered: v1.LogprobsMode.LOGPROBS_MODE_TEMPERED,
  raw: v1.LogprobsMode.LOGPROBS_MODE_RAW,
};

/** A prompt as the gRPC contract spells it. */
export function toSubmission(
  prompt: Prompt,
  stopTokenIds: number[],
  { open, close }: ReasoningFormat,
): Job['submission'] {
  const { settings } = prompt;
  return {
    requestId: prompt.requestId,
    abortId: prompt.exchangeId,
    promptIds: prompt.ids,
    images: prompt.images?.placed,
    compactPromptIds: prompt.images?.compactIds,
    mediaTokenIds: prompt.images?.mediaIds,
    priority: prompt.priority,
    cacheSalt: prompt.cacheSalt,
    adapter: settings.lora_path,
    grammar: prompt.grammar,
    logitsProcessors: settings.logits_processors,
    arguments: Object.fromEntries(
      Object.entries(settings.vllm_xargs ?? {}).map(([name, value]) => [name, toArgument(value)]),
    ),
    sampling: {
      seed: Long.fromString(settings.seed.text),
      seedDrawn: prompt.seedDrawn,
      maxTokens: settings.max_tokens,
      minTokens: settings.min_tokens,
      thinkingBudget: settings.thinking_token_budget,
      reasoning:
        settings.thinking_token_budget !== undefined || settings.logits_processors ? { open, close } : undefined,
      temperature: settings.temperature,
      topP: settings.top_p,
      topK: settings.top_k,
      minP: settings.min_p,
      presencePenalty: settings.presence_penalty,
      frequencyPenalty: settings.frequency_penalty,
      repetitionPenalty: settings.repetition_penalty,
      stopTokenIds,
      allowedTokenIds: settings.allowed_token_ids,
      forcedTokenIds: settings.forced_token_ids,
      logitBias: Object.entries(settings.logit_bias ?? {}).map(([id, bias]) => ({ tokenId: Number(id), bias })),
      logprobs: prompt.alternatives,
      logprobsMode: logprobsModes[settings.logprobs_mode],
      givenTokenIds: prompt.given,
      columns: prompt.columns,
      promptLogprobs: prompt.scoring?.top,
      candidateIds: prompt.scoring?.candidates?.ids,
      candidateWidth: prompt.scoring?.candidates?.width,
    },
  };
}

function toArgument(value: Scalar | Scalar[]): v1.Argument.$Properties {
  if (Array.isArray(value)) return { list: { items: value.map(toArgument) } };
  if (typeof value === 'string') return { text: value };
  return typeof value === 'number' ? { number: value } : { flag: value };
}
