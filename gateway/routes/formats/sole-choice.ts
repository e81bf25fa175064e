import { wholeDelta } from '../../generation/cursor.js';
import type { Generation } from '../../generation/generation.js';
import type { SamplingFields } from '../../generation/settings/fields.js';
import type { TokenRecord } from '../../generation/token-record.js';
import { LogprobsFormat } from './logprobs.js';
import { maskRows } from './replay-data.js';
import { TokenFields, type TokenFlags } from './token-fields.js';

/** What a trainer reads from a reply that has one answer, and no list of choices to put it in. */
export function soleChoiceFields(generation: Generation, body: TokenFlags & SamplingFields, withLogprobs: boolean) {
  const record = generation.records[0] as TokenRecord;
  const sglext = new TokenFields(generation, body).sglext();
  const format = new LogprobsFormat(generation.model.tokenizer.vocabulary, body.return_tokens_as_token_ids);
  const lossMask = record.lossMask();
  const samplingMask = maskRows(wholeDelta(record));
  return {
    sglext: (sglext || lossMask || samplingMask) && {
      ...sglext,
      // At most text has a place for logprobs in the output, and a trainer needs those of reasoning and calls too.
      completion_logprobs: withLogprobs ? [record.columns.get('logprobs')?.list()] : undefined,
      completion_loss_mask: lossMask && [lossMask],
      completion_sampling_mask: samplingMask && [samplingMask],
      matched_stop: record.finish?.matched,
    },
    prompt_logprobs: format.prompt(record.input, body.prompt_logprobs),
  };
}
