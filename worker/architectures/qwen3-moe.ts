// Qwen3, with a mixture of experts in place of some or all of its MLPs.
import { z } from 'zod';
import { type Architecture, smallMixture, smallWindow } from './architecture.js';
import { attention } from './blocks/attention.js';
import { experts } from './blocks/experts.js';
import { gatedMlp } from './blocks/gated-mlp.js';
import { embed, head } from './blocks/vocabulary.js';
import { count, enoughExperts, flag } from './config-keys.js';

const settings = (layers: number) =>
  z
    .object({
      attention_bias: flag,
      use_sliding_window: flag,
      sliding_window: count.optional(),
      num_experts: count.default(128),
      // transformers 5 saves num_experts under this name.
      num_local_experts: count.optional(),
      num_experts_per_tok: count.default(8),
      moe_intermediate_size: count.default(768),
      norm_topk_prob: flag,
      decoder_sparse_step: count.default(1),
      mlp_only_layers: z.array(z.int()).default([]),
    })
    .transform((given) => ({
      attentionBias: given.attention_bias,
      // Here, unlike in Qwen3, all layers slide or none.
      window: given.use_sliding_window ? given.sliding_window : undefined,
      experts: given.num_local_experts ?? given.num_experts,
      expertsPerToken: given.num_experts_per_tok,
      expertSize: given.moe_intermediate_size,
      normalizedRouting: given.norm_topk_prob,
      denseLayers: [...Array(layers).keys()].filter(
        (layer) => given.mlp_only_layers.includes(layer) || (layer + 1) % given.decoder_sparse_step !== 0,
      ),
    }))
    .check(enoughExperts);

export const qwen3Moe: Architecture<z.infer<ReturnType<typeof settings>>> = {
  modelTypes: ['qwen3_moe'],
  defaults: { max_position_embeddings: 32_768, num_key_value_heads: 4, intermediate_size: 6144, sliding_window: 4096 },
  settings,
  miniature: ({ window }) => ({ ...smallMixture, expertSize: 64, denseLayers: [], window: window && smallWindow }),

  build(program, config) {
    let hidden = embed(program);
    for (let index = 0; index < config.layers; index++) {
      const layer = `model.layers.${index}`;
      const dense = config.denseLayers.includes(index);
      hidden = attention(program, hidden, {
        module: `${layer}.self_attn`,
        norm: program.norm(`${layer}.input_layernorm`),
        qkvBias: config.attentionBias,
        outputBias: config.attentionBias,
        headNorms: {},
        window: config.window,
        rotation: program.rotation(),
        last: dense && index === config.layers - 1,
      });
      const mlp = { module: `${layer}.mlp`, norm: program.norm(`${layer}.post_attention_layernorm`) };
      hidden = dense
        ? gatedMlp(program, hidden, { ...mlp, width: config.intermediateSize })
        : experts(program, hidden, {
            ...mlp,
            index,
            router: 'gate',
            experts: config.experts,
            perToken: config.expertsPerToken,
            normalized: config.normalizedRouting,
            width: config.expertSize,
          });
    }
    return head(program, hidden, { norm: program.norm('model.norm') });
  },
};
