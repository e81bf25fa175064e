// A trainer's pin is the whole policy: nothing that an agent sends may reshape the distribution or fix the draw.
import { createHash } from 'node:crypto';
import { invalid } from '../../ground/errors.js';
import { requestedBudget, requestedThinkingBudget, type SamplingFields } from './fields.js';
import { guardFields } from './guard.js';
import { asksForMask, type Kept } from './replay-fields.js';
import { drawsSeed, neutral } from './settings.js';

/** The neutral values are spelled out, so that no default of the model's takes their place. */
const neutralPolicy: SamplingFields = {
  ...neutral,
  seed: undefined,
  logit_bias: undefined,
  allowed_token_ids: undefined,
  forced_token_ids: undefined,
  logits_processors: undefined,
  vllm_xargs: undefined,
  extra_args: undefined,
};

/** An agent's fields under a pin. Its stops, lengths and format stay, unless the pin has them under any name. */
export function pinFields<Fields extends SamplingFields>(fields: Fields, pin: SamplingFields & Kept): Fields {
  // A guard says nothing about sampling.
  if (Object.keys(pin).every((name) => name in guardFields)) return { ...fields, ...pin };
  const { return_sampling_mask, return_routed_experts, top_logprobs, ...policy } = pin;
  // A mask brings a top-k with it.
  if (asksForMask(fields) && !return_sampling_mask && !((pin.top_k ?? 0) > 0) && pin.temperature !== 0) {
    throw invalid('return_sampling_mask', "would change the session's pinned sampling, which has no top_k");
  }
  return {
    ...fields,
    ...neutralPolicy,
    ...policy,
    kept: { return_sampling_mask, return_routed_experts, top_logprobs },
    max_output_tokens: requestedBudget(pin) ?? requestedBudget(fields),
    thinking_token_budget: requestedThinkingBudget(pin) ?? requestedThinkingBudget(fields),
  };
}

/**
 * The pin for one request of its session. The first has the pin's seed, and each later one a seed made from it. With one
 * seed for all, a repeated request would repeat its answer, and a rewritten history would meet the noise that shaped it.
 */
export async function pinForRequest(pin: SamplingFields, countEarlier: () => Promise<number>): Promise<SamplingFields> {
  const earlier = drawsSeed(pin) ? 0 : await countEarlier();
  if (earlier === 0) return pin;
  return { ...pin, seed: createHash('sha256').update(`${pin.seed} ${earlier}`).digest().readUIntBE(0, 6) };
}
