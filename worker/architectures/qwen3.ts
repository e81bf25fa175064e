import { z } from 'zod';
import type { Architecture } from './architecture.js';
import { type DenseSettings, denseDecoder, denseMiniature } from './blocks/dense-decoder.js';
import { flag, qwenWindows } from './config-keys.js';

export const qwen3: Architecture<DenseSettings> = {
  modelTypes: ['qwen3'],
  defaults: { max_position_embeddings: 32_768, sliding_window: 4096, head_dim: 128 },
  settings: (layers) =>
    z.intersection(z.object({ attention_bias: flag }), qwenWindows(layers)).transform((given) => ({
      qkvBias: given.attention_bias,
      outputBias: given.attention_bias,
      mlpBias: false,
      qkNorm: true,
      windows: given.windows,
    })),
  miniature: denseMiniature,
  build: denseDecoder,
};
