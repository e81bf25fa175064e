import { z } from 'zod';
import { type Architecture, slidingKeys, windowsOf } from './architecture.js';

/** Every layer slides, unless the window is null. With `layer_types`, transformers loads it as Ministral, which mixes. */
export const mistral: Architecture = {
  modelType: 'mistral',
  defaults: { max_position_embeddings: 131_072, num_key_value_heads: 8, sliding_window: 4096 },
  features: (layers) =>
    z.object(slidingKeys(layers)).transform((given) => ({
      qkvBias: false,
      outputBias: false,
      mlpBias: false,
      qkNorm: false,
      windows: windowsOf(layers, given, () => true),
    })),
};
