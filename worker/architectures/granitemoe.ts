// Llama's attention and a mixture of experts, with a multiplier at four places.
import { z } from 'zod';
import { type Architecture, smallMixture } from './architecture.js';
import { attention } from './blocks/attention.js';
import { experts } from './blocks/experts.js';
import { embed, head } from './blocks/vocabulary.js';
import { count, enoughExperts, flag } from './config-keys.js';

const multiplier = z.number().positive().default(1);

const settings = z
  .object({
    attention_bias: flag,
    num_local_experts: count.default(8),
    num_experts_per_tok: count.default(2),
    embedding_multiplier: multiplier,
    attention_multiplier: multiplier,
    residual_multiplier: multiplier,
    logits_scaling: multiplier,
  })
  .transform((given) => ({
    attentionBias: given.attention_bias,
    experts: given.num_local_experts,
    expertsPerToken: given.num_experts_per_tok,
    embeddingMultiplier: given.embedding_multiplier,
    attentionMultiplier: given.attention_multiplier,
    residualMultiplier: given.residual_multiplier,
    logitsScaling: given.logits_scaling,
  }))
  .check(enoughExperts);

export const granitemoe: Architecture<z.infer<typeof settings>> = {
  modelTypes: ['granitemoe'],
  defaults: { max_position_embeddings: 2048 },
  settings: () => settings,
  // The published multipliers would make so small a model's logits flat.
  miniature: () => ({
    ...smallMixture,
    embeddingMultiplier: 2,
    attentionMultiplier: 0.1,
    residualMultiplier: 0.7,
    logitsScaling: 1.2,
  }),

  build(program, config) {
    let hidden = embed(program, { scale: config.embeddingMultiplier });
    for (let index = 0; index < config.layers; index++) {
      const layer = `model.layers.${index}`;
      hidden = attention(program, hidden, {
        module: `${layer}.self_attn`,
        norm: program.norm(`${layer}.input_layernorm`),
        qkvBias: config.attentionBias,
        outputBias: config.attentionBias,
        rotation: program.rotation(),
        scale: config.attentionMultiplier,
        outputScale: config.residualMultiplier,
      });
      hidden = experts(program, hidden, {
        index,
        module: `${layer}.block_sparse_moe`,
        router: 'router',
        published: { router: 'router.layer.weight', gateUp: 'input_linear.weight', down: 'output_linear.weight' },
        norm: program.norm(`${layer}.post_attention_layernorm`),
        experts: config.experts,
        perToken: config.expertsPerToken,
        normalized: true,
        width: config.intermediateSize,
        scale: config.residualMultiplier,
      });
    }
    return head(program, hidden, { norm: program.norm('model.norm'), scale: 1 / config.logitsScaling });
  },
};
