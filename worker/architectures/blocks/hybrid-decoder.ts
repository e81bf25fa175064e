// Qwen3.5's layers, whatever their MLP: most have the gated delta rule, and the others gated attention.
import { z } from 'zod';
import type { DeltaShape, Norm } from '../../devices/operators.js';
import { count, flag, supported } from '../config-keys.js';
import type { ModelConfig } from '../model-config.js';
import type { Program } from '../program.js';
import { attention } from './attention.js';
import { gatedDelta } from './gated-delta.js';
import { embed, head } from './vocabulary.js';

export interface HybridSettings {
  attentionLayers: number[];
  attentionBias: boolean;
  linearAttention: DeltaShape;
}

/** Adds a layer's MLP to `hidden`. */
export type Mlp = (hidden: string, layer: { index: number; module: string; norm: Norm }) => string;

const headSize = count.multipleOf(16, { error: ({ input }) => `${input} is not supported, only multiples of 16` });

export const hybridSettings = (layers: number): z.ZodType<HybridSettings> =>
  z
    .object({
      layer_types: z.array(supported('linear_attention', 'full_attention')).length(layers).optional(),
      full_attention_interval: count.default(4),
      attention_bias: flag,
      linear_num_key_heads: count.default(16),
      linear_num_value_heads: count.default(32),
      linear_key_head_dim: headSize.default(128),
      linear_value_head_dim: headSize.default(128),
      linear_conv_kernel_dim: count.min(2).default(4),
    })
    .refine((given) => given.linear_num_value_heads % given.linear_num_key_heads === 0, {
      path: ['linear_num_key_heads'],
      error: 'it does not divide linear_num_value_heads',
    })
    .transform((given) => ({
      attentionLayers: [...Array(layers).keys()].filter((layer) =>
        given.layer_types
          ? given.layer_types[layer] === 'full_attention'
          : (layer + 1) % given.full_attention_interval === 0,
      ),
      attentionBias: given.attention_bias,
      linearAttention: {
        keyHeads: given.linear_num_key_heads,
        valueHeads: given.linear_num_value_heads,
        keySize: given.linear_key_head_dim,
        valueSize: given.linear_value_head_dim,
        taps: given.linear_conv_kernel_dim,
      },
    }))
    .refine(({ attentionLayers }) => attentionLayers.length > 0, {
      path: ['layer_types'],
      error: 'a model without any full_attention layer is not supported',
    });

export const hybridMiniature = ({ linearAttention: shape }: HybridSettings) => ({
  attentionLayers: [1],
  linearAttention: { ...shape, keyHeads: 2, valueHeads: (2 * shape.valueHeads) / shape.keyHeads },
});

export function hybridDecoder(program: Program, config: ModelConfig<HybridSettings>, mlp: Mlp): string {
  const norm = (module: string) => program.norm(module, { offset: 1 });
  let hidden = embed(program);
  for (let index = 0; index < config.layers; index++) {
    const layer = `model.layers.${index}`;
    const before = norm(`${layer}.input_layernorm`);
    hidden = config.attentionLayers.includes(index)
      ? attention(program, hidden, {
          module: `${layer}.self_attn`,
          norm: before,
          qkvBias: config.attentionBias,
          outputBias: config.attentionBias,
          headNorms: { offset: 1 },
          rotation: program.rotation(),
          gated: true,
        })
      : gatedDelta(program, hidden, { ...config.linearAttention, module: `${layer}.linear_attn`, norm: before });
    hidden = mlp(hidden, { index, module: `${layer}.mlp`, norm: norm(`${layer}.post_attention_layernorm`) });
  }
  return head(program, hidden, { norm: norm('model.norm') });
}
