// Qwen3.5, with a mixture of experts and a shared expert in place of every MLP.
import { z } from 'zod';
import { type Architecture, languageModelName, smallMixture } from './architecture.js';
import { experts } from './blocks/experts.js';
import { hybridDecoder, hybridMiniature, hybridSettings } from './blocks/hybrid-decoder.js';
import { count, enoughExperts } from './config-keys.js';

const mixture = z
  .object({
    num_experts: count.default(256),
    num_experts_per_tok: count.default(8),
    moe_intermediate_size: count.default(512),
    shared_expert_intermediate_size: count.default(512),
  })
  .transform((given) => ({
    experts: given.num_experts,
    expertsPerToken: given.num_experts_per_tok,
    expertSize: given.moe_intermediate_size,
    sharedExpertSize: given.shared_expert_intermediate_size,
    // No layer has a plain MLP, so a config.json may say anything of its size, or nothing.
    intermediateSize: given.moe_intermediate_size,
  }))
  .check(enoughExperts);

const settings = (layers: number) => z.intersection(hybridSettings(layers), mixture);

export const qwen35Moe: Architecture<z.infer<ReturnType<typeof settings>>> = {
  modelTypes: ['qwen3_5_moe', 'qwen3_5_moe_text'],
  defaults: {
    max_position_embeddings: 32_768,
    num_key_value_heads: 2,
    head_dim: 256,
    partial_rotary_factor: 0.25,
    intermediate_size: 512,
  },
  settings,
  tensorName: languageModelName,
  miniature: (config) => ({ ...hybridMiniature(config), ...smallMixture, expertSize: 64, sharedExpertSize: 64 }),
  build: (program, config) =>
    hybridDecoder(program, config, (hidden, layer) =>
      experts(program, hidden, {
        ...layer,
        router: 'gate',
        experts: config.experts,
        perToken: config.expertsPerToken,
        normalized: true,
        width: config.expertSize,
        sharedWidth: config.sharedExpertSize,
      }),
    ),
};
