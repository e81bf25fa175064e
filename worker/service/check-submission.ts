import { isColumnName, wants } from '../../proto/columns.js';
import { MOST_ALTERNATIVES, v1 } from '../../proto/contract.js';
import { Refusal } from '../ground/refusal.js';

type Model = Pick<v1.DescribeResponse, 'vocabSize' | 'maxModelLen' | 'logitsProcessors' | 'routing'>;

function expect(holds: boolean, param: string, rule: string): void {
  if (!holds) throw new Refusal(`${param} ${rule}.`, param);
}

function expectTokens(ids: readonly number[], param: string, { vocabSize }: Model): void {
  const stray = ids.find((id) => id >= vocabSize);
  expect(stray === undefined, param, `has the token ID ${stray}, outside the vocabulary of ${vocabSize}`);
}

/** Throws a `Refusal` unless a backend can trust every field. Any gRPC client may have sent them. */
export function checkSubmission(submission: v1.Submission, model: Model): void {
  const { promptIds, sampling, grammar } = submission;
  expect(Boolean(sampling), 'sampling', 'is required');
  expect(promptIds.length > 0, 'prompt', 'must have at least one token');
  expectTokens(promptIds, 'prompt', model);
  expect(!(submission.snapshot && submission.adapter), 'lora_path', 'cannot go with a snapshot');
  if (promptIds.length + sampling.maxTokens > model.maxModelLen) {
    const asked = `The prompt's ${promptIds.length} tokens and the ${sampling.maxTokens} to generate`;
    throw new Refusal(`${asked} exceed the context length of ${model.maxModelLen} tokens.`, 'max_tokens');
  }
  checkSampling(sampling, model);
  checkCandidates(submission, model);

  for (const { outputIds, scoreFrom, inputRowsFrom } of submission.sequences) {
    expectTokens(outputIds, 'output_ids', model);
    expect(outputIds.length <= sampling.maxTokens, 'output_ids', 'must not be longer than max_tokens');
    const scorable = scoreFrom === null || (scoreFrom >= 1 && scoreFrom <= promptIds.length);
    expect(scorable, 'score_from', "must be from 1 to the prompt's length");
    expect(inputRowsFrom <= promptIds.length + outputIds.length, 'input_rows_from', 'must lie within the sequence');
  }
  if (grammar) {
    expect(grammar.kind > 0 && grammar.kind in v1.GrammarKind, 'grammar', 'has no kind that this worker knows');
    expectTokens(grammar.afterTokenIds, 'grammar', model);
  }
  const loaded = model.logitsProcessors;
  for (const name of submission.logitsProcessors) {
    const rule = `names "${name}", but --logits-processor has loaded ${loaded.join(', ') || 'none'}`;
    expect(loaded.includes(name), 'logits_processors', rule);
  }
  for (const [name, argument] of Object.entries(submission.arguments)) {
    const flat = (argument.list?.items ?? [argument]).every((item) => item.value && item.value !== 'list');
    expect(flat, 'vllm_xargs', `must give "${name}" a scalar or a flat list`);
  }
}

export function checkImages({ images, compactPromptIds }: v1.Submission, model: Model, readsImages: boolean): void {
  if (images.length === 0) return;
  expect(
    readsImages,
    'images',
    "need a worker with --engine vllm or --engine sglang: Tokenwire's own engine reads only text",
  );
  expect(
    images.every(({ url }) => url.startsWith('data:image/')),
    'images',
    'must be data URLs',
  );
  expect(compactPromptIds.length > 0, 'compact_prompt_ids', 'must come with images');
  expectTokens(compactPromptIds, 'compact_prompt_ids', model);
}

function checkCandidates({ promptIds, sampling, sequences }: v1.Submission, model: Model): void {
  const { candidateIds, candidateWidth: width } = sampling;
  if (width === 0 && candidateIds.length === 0) return;
  expect(width <= MOST_ALTERNATIVES, 'candidates', `must be at most ${MOST_ALTERNATIVES} a position`);
  const alone = sampling.maxTokens === 0 && sampling.givenTokenIds.length === 0;
  expect(alone, 'candidates', 'go with neither an output nor given tokens');
  const fit = ({ scoreFrom }: v1.Sequence) =>
    candidateIds.length === width * (promptIds.length - (scoreFrom ?? promptIds.length));
  expect(sequences.every(fit), 'candidates', 'must have a row for each scored position');
  expectTokens(candidateIds, 'candidates', model);
}

function checkSampling(sampling: v1.Sampling, model: Model): void {
  const { temperature, topP, minP, repetitionPenalty, allowedTokenIds, stopTokenIds, logitBias } = sampling;
  // The sampler works in float32, where a larger number is infinite.
  const finite = (value: number) => Number.isFinite(Math.fround(value));
  expect(sampling.minTokens <= sampling.maxTokens, 'min_tokens', 'must not exceed max_tokens');
  expect(finite(temperature) && temperature >= 0, 'temperature', 'must be finite and at least 0');
  expect(topP > 0 && topP <= 1, 'top_p', 'must be above 0 and at most 1');
  expect(minP >= 0 && minP <= 1, 'min_p', 'must be from 0 to 1');
  expect(finite(sampling.presencePenalty), 'presence_penalty', 'must be finite');
  expect(finite(sampling.frequencyPenalty), 'frequency_penalty', 'must be finite');
  expect(finite(repetitionPenalty) && repetitionPenalty > 0, 'repetition_penalty', 'must be finite and above 0');
  expect((sampling.logprobs ?? 0) <= MOST_ALTERNATIVES, 'logprobs', `must be at most ${MOST_ALTERNATIVES}`);
  expect(sampling.promptLogprobs <= MOST_ALTERNATIVES, 'prompt_logprobs', `must be at most ${MOST_ALTERNATIVES}`);
  expect(sampling.logprobsMode in v1.LogprobsMode, 'logprobs_mode', 'is not one that this worker knows');
  expect(sampling.columns.every(isColumnName), 'columns', 'has one that this worker does not know');
  const needsMask = wants(sampling, 'sampling_logprobs') || wants(sampling, 'sampling_mask_logprobs');
  expect(
    !needsMask || wants(sampling, 'sampling_mask'),
    'columns',
    "must have sampling_mask with that mask's logprobs",
  );
  expect(
    !wants(sampling, 'routed_experts') || Boolean(model.routing),
    'return_routed_experts',
    'needs a mixture of experts',
  );

  const biased = logitBias.map(({ tokenId }) => tokenId);
  expectTokens(stopTokenIds, 'stop_token_ids', model);
  expectTokens(allowedTokenIds, 'allowed_token_ids', model);
  expectTokens(sampling.forcedTokenIds, 'forced_token_ids', model);
  expectTokens(sampling.givenTokenIds, 'logprob_token_ids', model);
  expect(
    sampling.givenTokenIds.length <= MOST_ALTERNATIVES,
    'logprob_token_ids',
    `must be at most ${MOST_ALTERNATIVES}`,
  );
  expectTokens(biased, 'logit_bias', model);
  expect(new Set(biased).size === biased.length, 'logit_bias', 'must not name a token twice');
  expect(!logitBias.some(({ bias }) => !finite(bias)), 'logit_bias', 'must be finite');
  if (sampling.minTokens > 0 && allowedTokenIds.length > 0) {
    const stops = new Set(stopTokenIds);
    const choosable = allowedTokenIds.some((id) => !stops.has(id));
    expect(choosable, 'allowed_token_ids', 'has only stop tokens, which min_tokens forbids');
  }
}
