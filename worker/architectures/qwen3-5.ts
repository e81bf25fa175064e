import { type Architecture, languageModelName } from './architecture.js';
import { gatedMlp } from './blocks/gated-mlp.js';
import { type HybridSettings, hybridDecoder, hybridMiniature, hybridSettings } from './blocks/hybrid-decoder.js';

export const qwen35: Architecture<HybridSettings> = {
  modelTypes: ['qwen3_5', 'qwen3_5_text'],
  defaults: { max_position_embeddings: 32_768, num_key_value_heads: 4, head_dim: 256, partial_rotary_factor: 0.25 },
  settings: hybridSettings,
  tensorName: languageModelName,
  miniature: hybridMiniature,
  build: (program, config) =>
    hybridDecoder(program, config, (hidden, { index, module, norm }) => {
      const [rows] = index === config.layers - 1 ? program.narrow(hidden) : [hidden];
      return gatedMlp(program, rows, { module, norm, width: config.intermediateSize });
    }),
};
