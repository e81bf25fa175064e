import { z } from 'zod';
import type { Architecture } from './architecture.js';
import { type DenseSettings, denseDecoder, denseMiniature } from './blocks/dense-decoder.js';
import { slidingKeys, windowsOf } from './config-keys.js';

/** Every layer slides, unless the window is null. With `layer_types`, transformers loads it as Ministral, which mixes. */
export const mistral: Architecture<DenseSettings> = {
  modelTypes: ['mistral'],
  defaults: { max_position_embeddings: 131_072, num_key_value_heads: 8, sliding_window: 4096 },
  settings: (layers) =>
    z.object(slidingKeys(layers)).transform((given) => ({
      qkvBias: false,
      outputBias: false,
      mlpBias: false,
      qkNorm: false,
      windows: windowsOf(layers, given, () => true),
    })),
  miniature: denseMiniature,
  build: denseDecoder,
};
