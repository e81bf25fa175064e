// The models that the doctor's generated ones are like, as far as that decides which kernels run.
import { parseModelConfig } from '../../architectures/config.js';

const usual = (keys: Record<string, unknown>) =>
  parseModelConfig(
    { vocab_size: 151_936, hidden_size: 4096, intermediate_size: 12_288, num_hidden_layers: 4, ...keys },
    'a usual model',
  );

export const usualModels = {
  /** Qwen3-8B, but with a window and biases. */
  'dense model': usual({
    model_type: 'qwen3',
    num_attention_heads: 32,
    num_key_value_heads: 8,
    attention_bias: true,
    use_sliding_window: true,
    max_window_layers: 0,
  }),
  /** Qwen3-30B-A3B. */
  'mixture of experts': usual({
    model_type: 'qwen3_moe',
    num_attention_heads: 32,
    head_dim: 128,
    norm_topk_prob: true,
  }),
  /** Qwen3.5-9B. */
  hybrid: usual({ model_type: 'qwen3_5_text', num_attention_heads: 16 }),
};
