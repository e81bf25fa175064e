import { z } from 'zod';
import { type Architecture, flag, slidingKeys, windowsOf } from './architecture.js';

/** With `use_sliding_window`, the layers from `max_window_layers` on slide. */
export const qwenWindows = (layers: number) =>
  z
    .object({ ...slidingKeys(layers), use_sliding_window: flag, max_window_layers: z.int().default(28) })
    .transform((given) => ({
      windows: given.use_sliding_window
        ? windowsOf(layers, given, (layer) => layer >= given.max_window_layers)
        : undefined,
    }));

export const qwen2: Architecture = {
  modelType: 'qwen2',
  defaults: { max_position_embeddings: 32_768, sliding_window: 4096 },
  features: (layers) =>
    qwenWindows(layers).transform(({ windows }) => ({
      qkvBias: true,
      outputBias: false,
      mlpBias: false,
      qkNorm: false,
      windows,
    })),
};
