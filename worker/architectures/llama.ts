import { z } from 'zod';
import type { Architecture } from './architecture.js';
import { type DenseSettings, denseDecoder, denseMiniature } from './blocks/dense-decoder.js';
import { flag, supported } from './config-keys.js';

export const llama: Architecture<DenseSettings> = {
  modelTypes: ['llama'],
  defaults: { max_position_embeddings: 2048 },
  settings: () =>
    z
      .object({
        attention_bias: flag,
        mlp_bias: flag,
        use_sliding_window: z.literal(false, 'Llama has no sliding window').optional(),
        layer_types: z.array(supported('full_attention')).optional(),
      })
      .transform((given) => ({
        qkvBias: given.attention_bias,
        outputBias: given.attention_bias,
        mlpBias: given.mlp_bias,
        qkNorm: false,
      })),
  miniature: denseMiniature,
  build: denseDecoder,
};
