import type { Architecture } from './architecture.js';
import { type DenseSettings, denseDecoder, denseMiniature } from './blocks/dense-decoder.js';
import { qwenWindows } from './config-keys.js';

export const qwen2: Architecture<DenseSettings> = {
  modelTypes: ['qwen2'],
  defaults: { max_position_embeddings: 32_768, sliding_window: 4096 },
  settings: (layers) =>
    qwenWindows(layers).transform(({ windows }) => ({
      qkvBias: true,
      outputBias: false,
      mlpBias: false,
      qkNorm: false,
      windows,
    })),
  miniature: denseMiniature,
  build: denseDecoder,
};
