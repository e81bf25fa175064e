/** Qwen3.5's part of a tiny checkpoint. The types without `_text` are laid out as it is published. */

const LAYERS = {
  head_dim: 32,
  full_attention_interval: 2,
  linear_num_key_heads: 2,
  linear_num_value_heads: 4,
  linear_key_head_dim: 16,
  linear_value_head_dim: 32,
  linear_conv_kernel_dim: 4,
};

const EXPERTS = {
  intermediate_size: undefined,
  num_experts: 7,
  num_experts_per_tok: 3,
  moe_intermediate_size: 48,
  shared_expert_intermediate_size: 40,
};

export const HYBRIDS = {
  qwen3_5: { architectures: ['Qwen3_5ForConditionalGeneration'], ...LAYERS },
  qwen3_5_text: { architectures: ['Qwen3_5ForCausalLM'], ...LAYERS },
  qwen3_5_moe: { architectures: ['Qwen3_5MoeForConditionalGeneration'], ...LAYERS, ...EXPERTS },
  qwen3_5_moe_text: { architectures: ['Qwen3_5MoeForCausalLM'], ...LAYERS, ...EXPERTS },
};

export const isHybrid = (config) => Object.hasOwn(HYBRIDS, config.model_type);
const readsImages = (config) => isHybrid(config) && !config.model_type.endsWith('_text');

export function hasDeltaRule(config, layer) {
  if (!isHybrid(config)) return false;
  return config.layer_types?.[layer].startsWith('linear') ?? (layer + 1) % config.full_attention_interval > 0;
}

/** `add(name, shape, mean, spread)` draws a tensor. Some heads forget within a token, and some after hundreds. */
export function addDeltaRule(config, module, add) {
  const { hidden_size: hidden, linear_num_value_heads: heads, linear_value_head_dim: size } = config;
  const channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + heads * size;
  for (const [part, rows] of Object.entries({ qkv: channels, z: heads * size, b: heads, a: heads })) {
    add(`${module}.in_proj_${part}.weight`, [rows, hidden], 0, 1.5 / Math.sqrt(hidden));
  }
  add(`${module}.conv1d.weight`, [channels, 1, config.linear_conv_kernel_dim], 0, 0.5);
  add(`${module}.A_log`, [heads], -2.5, 2);
  add(`${module}.dt_bias`, [heads], -0.5, 1);
  add(`${module}.norm.weight`, [size], 1, 0.2);
  add(`${module}.out_proj.weight`, [hidden, heads * size], 0, 0.7 / Math.sqrt(heads * size));
}

export function addSharedExpert(config, module, add) {
  const { hidden_size: hidden, shared_expert_intermediate_size: width } = config;
  const matrix = (name, shape) => add(`${module}${name}.weight`, shape, 0, 1 / Math.sqrt(shape[1]));
  for (const part of ['gate', 'up']) matrix(`.${part}_proj`, [width, hidden]);
  matrix('.down_proj', [hidden, width]);
  matrix('_gate', [1, hidden]);
}

/** What config.json holds. */
export function publishedConfig(config) {
  if (!readsImages(config)) return config;
  const { architectures, model_type, tie_word_embeddings } = config;
  const text_config = { ...config, architectures: undefined, model_type: `${model_type}_text` };
  const vision = { depth: 1, hidden_size: 16, intermediate_size: 16, num_heads: 2, num_position_embeddings: 16 };
  const vision_config = { ...vision, out_hidden_size: config.hidden_size };
  return { architectures, model_type, tie_word_embeddings, text_config, vision_config };
}

/** One tensor each stands for the vision tower and for the layer that drafts. */
export function publishedTensors(config, tensors) {
  if (!readsImages(config)) return tensors;
  const others = ['model.visual.merger.norm.weight', 'mtp.norm.weight'];
  return [
    ...tensors.map((tensor) => ({ ...tensor, name: tensor.name.replace(/^model\./, 'model.language_model.') })),
    ...others.map((name) => ({ name, shape: [16], values: new Float32Array(16).fill(1) })),
  ];
}
