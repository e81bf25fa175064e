// How a request asks for sampling masks and routed experts.
import { z } from 'zod';

/** Every generation route has these, and the token-level ones both in `sampling_params` and beside it. */
export const replayFields = z
  .object({
    return_sampling_mask: z.boolean().describe('Return the IDs that each output token was drawn among'),
    sampling_logprobs_mode: z.enum(['selected', 'support']).describe("support: the logprobs of all of a mask's tokens"),
    return_flat_raw_sampling_mask: z.boolean(),
    return_flat_raw_sampling_mask_b64: z.boolean(),
    return_routed_experts: z.boolean().describe('Return the experts that each token but the last went to'),
    routed_experts_prompt_start: z.int().min(0).describe('The first position that routed experts are returned for'),
    routed_experts_start_len: z.int().min(-1).describe("The same, where -1 is the prompt's last position"),
  })
  .partial().shape;

/** What a session's trainer has pinned to be kept for the export. No reply grows by it. */
export interface Kept {
  return_sampling_mask?: boolean;
  return_routed_experts?: boolean;
  top_logprobs?: number;
}

export type ReplayFields = z.infer<z.ZodObject<typeof replayFields>> & {
  /** slime's way to ask for masks. */
  custom_params?: { return_top_p_token_ids?: boolean | null };
  kept?: Kept;
};

export const replayFieldsOf = (fields: object): ReplayFields =>
  Object.fromEntries(Object.entries(fields).filter(([name]) => Object.hasOwn(replayFields, name)));

export const asksForMask = (fields: ReplayFields) =>
  Boolean(fields.return_sampling_mask || fields.custom_params?.return_top_p_token_ids);

export const needsMask = (fields: ReplayFields) => asksForMask(fields) || Boolean(fields.kept?.return_sampling_mask);
