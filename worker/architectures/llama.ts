import { z } from 'zod';
import { type Architecture, flag, supported } from './architecture.js';

export const llama: Architecture = {
  modelType: 'llama',
  defaults: { max_position_embeddings: 2048 },
  features: () =>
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
};
