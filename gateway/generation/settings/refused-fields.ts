// Fields of vLLM's and SGLang's that would change the result, and that no route honours.
import { z } from 'zod';
import { unsupported } from '../../ground/validation.js';

/** Every generation route has these, and the token-level ones both in `sampling_params` and beside it. */
export const refusedFields = {
  bad_words: unsupported(),
  beam_width: unsupported(1),
  best_of: unsupported(1),
  custom_logit_processor: unsupported(),
  ec_transfer_params: unsupported(),
  guided_whitespace_pattern: unsupported(),
  kv_transfer_params: unsupported(),
  length_penalty: unsupported(1),
  media_io_kwargs: unsupported(),
  mm_processor_kwargs: unsupported(),
  prompt_logprob_start: unsupported(0),
  prompt_logprob_token_ids: unsupported(),
  repetition_detection: z
    .object({ max_pattern_size: unsupported(0) })
    .optional()
    .describe('Not supported'),
  return_flat_raw_output_top_logprobs: unsupported(),
  return_flat_raw_top_logprobs: unsupported(),
  return_hidden_states: unsupported(),
  session_params: unsupported(),
  stop_regex: unsupported(),
  trace_decode_token_ids: unsupported(),
  use_beam_search: unsupported(),
  use_remaining_context: unsupported(),
  watermark: unsupported({ enabled: false }),
};
