// The trainer's probe, as an update and an adapter's load take it.
import { z } from 'zod';
import { ProbeCheck } from '../../fleet/trainer-probe.js';
import type { Model } from '../../generation/model.js';
import { tokenIdsField } from '../../generation/settings/fields.js';
import { invalid } from '../../ground/errors.js';
import { limits } from '../../ground/limits.js';
import { only } from './fields.js';

export const probeField = only({
  token_ids: tokenIdsField,
  logprobs: z.array(z.number()).describe("The trainer's own, of all but the first token, at temperature 1"),
  dtype: z.enum(['float32', 'float16', 'bfloat16']).nullish().describe('What the trainer computed them in'),
  tolerance: z.number().min(0).nullish().describe('The largest mean gap that passes'),
}).optional();

export const probeResult = z.object({ mean_gap: z.number().nullable(), tolerance: z.number() }).optional();

export async function readProbe(
  field: z.infer<typeof probeField>,
  model: () => Promise<Model>,
): Promise<ProbeCheck | undefined> {
  if (!field) return undefined;
  const { token_ids, logprobs, dtype, tolerance } = field;
  const { tokenizer, description } = await model();
  // Another engine scores only a prompt that leaves room for a token.
  const most = Math.min(limits.probeTokens, description.maxModelLen - 1);
  if (token_ids.length < 2 || token_ids.length > most) throw invalid('probe.token_ids', `expected 2 to ${most} tokens`);
  if (logprobs.length !== token_ids.length - 1) {
    throw invalid('probe.logprobs', `expected ${token_ids.length - 1}: one for each token but the first`);
  }
  const tokenIds = tokenizer.check(token_ids, 'probe.token_ids');
  return new ProbeCheck(
    { tokenIds, logprobs, dtype: dtype ?? undefined, tolerance: tolerance ?? undefined },
    description.precision,
  );
}
