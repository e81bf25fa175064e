import type { Alternatives } from '../../../proto/columns.js';
import type { Vocabulary } from '../../../tokenizer/vocabulary.js';
import type { Delta } from '../../generation/cursor.js';
import { LazyList } from '../../ground/json/stringify.js';
import { givenPairs, pairsOf } from './logprobs.js';
import { sglangMasks, sglangRoutes } from './replay-data.js';

/** A short list is faster to write at once. */
const listOf = (ids: number[], build: (id: number, index: number) => unknown) =>
  ids.length > 4096 ? new LazyList(ids, build) : ids.map(build);

/** SGLang's `meta_info`. Its lists cover the delta, and its counts all so far. With a vocabulary, tuples hold text. */
export function metaInfo(delta: Delta, vocabulary?: Vocabulary) {
  const { record, start, end, finish } = delta;
  const { prompt, input } = record;
  const tuple = (id: number, logprob: number | null) => [logprob, id, vocabulary?.token(id).text ?? null];
  const tuples = (top: Alternatives | undefined) => pairsOf(top, prompt.logprobs).map((pair) => tuple(...pair));
  const given = (top: Alternatives | undefined) => givenPairs(prompt, top).map((pair) => tuple(...pair));
  const info = {
    id: prompt.requestId,
    finish_reason: finish
      ? {
          stop: { type: 'stop', matched: finish.matched },
          length: { type: 'length', length: end },
          abort: { type: 'abort', message: 'Aborted' },
        }[finish.reason]
      : null,
    prompt_tokens: prompt.ids.length,
    completion_tokens: end,
    cached_tokens: input.cachedTokens,
    weight_version: record.weightVersion,
    weight_versions: record.versions,
    loss_mask: record.lossMask(start, end),
    ...sglangMasks(delta),
    ...sglangRoutes(delta),
  };
  if (prompt.logprobs === undefined) return info;

  // The list starts with the token before the first scored one, which has no logprob.
  const scores = start === 0 ? input.scores : undefined;
  const scoredIds = scores && prompt.scoring ? prompt.ids.slice(prompt.scoring.from - 1) : [];
  const outputIds = record.ids.slice(start, end);
  const beside = (list: typeof tuples) => [
    new LazyList(scoredIds, (_, index) => (index > 0 ? list(scores?.get(index - 1)?.top) : null)),
    new LazyList(outputIds, (_, index) => list(record.alternatives(start + index))),
  ];
  const [input_top_logprobs, output_top_logprobs] = prompt.logprobs > 0 ? beside(tuples) : [];
  const [input_token_ids_logprobs, output_token_ids_logprobs] = prompt.given.length > 0 ? beside(given) : [];
  return {
    ...info,
    input_token_logprobs: listOf(scoredIds, (id, index) => tuple(id, scores?.logprob(index - 1) ?? null)),
    output_token_logprobs: listOf(outputIds, (id, index) => tuple(id, record.logprob(start + index))),
    output_token_logprobs_length: end,
    input_top_logprobs,
    output_top_logprobs,
    input_token_ids_logprobs,
    output_token_ids_logprobs,
  };
}
