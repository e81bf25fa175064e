import { z } from 'zod';
import type { Architecture } from './architecture.js';
import { type DenseSettings, denseDecoder, denseMiniature } from './blocks/dense-decoder.js';
import { count, flag, slidingKeys, windowsOf } from './config-keys.js';

/** Some layers have no rotation. With `use_sliding_window`, those slide. */
export const smollm3: Architecture<DenseSettings> = {
  modelTypes: ['smollm3'],
  defaults: { max_position_embeddings: 32_768, num_key_value_heads: 4, rope_theta: 2e6, tie_word_embeddings: true },
  settings: (layers) =>
    z
      .object({
        ...slidingKeys(layers),
        use_sliding_window: flag,
        attention_bias: flag,
        mlp_bias: flag,
        // In spite of its name, a 1 here marks a layer that is rotated.
        no_rope_layers: z.array(z.coerce.number()).min(layers).optional(),
        no_rope_layer_interval: count.default(4),
      })
      .refine((given) => given.use_sliding_window || !given.layer_types?.includes('sliding_attention'), {
        path: ['layer_types'],
        error: 'without use_sliding_window, whether transformers slides depends on its attention backend',
      })
      .transform((given) => {
        const rotated = (layer: number) => given.no_rope_layers?.[layer] ?? (layer + 1) % given.no_rope_layer_interval;
        const unrotated = [...Array(layers).keys()].filter((layer) => !rotated(layer));
        return {
          qkvBias: given.attention_bias,
          outputBias: given.attention_bias,
          mlpBias: given.mlp_bias,
          qkNorm: false,
          windows: given.use_sliding_window ? windowsOf(layers, given, (layer) => !rotated(layer)) : undefined,
          unrotatedLayers: unrotated.length > 0 ? unrotated : undefined,
        };
      }),
  miniature: denseMiniature,
  build: denseDecoder,
};
