import { z } from 'zod';
import { type Architecture, flag } from './architecture.js';
import { qwen2, qwenWindows } from './qwen2.js';

export const qwen3: Architecture = {
  modelType: 'qwen3',
  defaults: { ...qwen2.defaults, head_dim: 128 },
  features: (layers) =>
    z.intersection(z.object({ attention_bias: flag }), qwenWindows(layers)).transform((given) => ({
      qkvBias: given.attention_bias,
      outputBias: given.attention_bias,
      mlpBias: false,
      qkNorm: true,
      windows: given.windows,
    })),
};
