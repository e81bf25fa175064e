/** The experts of a tiny checkpoint, as they are published or, if `fused`, under transformers' names in memory. */

export const MIXTURES = {
  granitemoe: {
    architectures: ['GraniteMoeForCausalLM'],
    intermediate_size: 48,
    num_local_experts: 7,
    num_experts_per_tok: 3,
    embedding_multiplier: 3,
    attention_multiplier: 0.17,
    residual_multiplier: 0.8,
    logits_scaling: 1.5,
  },
  qwen3_moe: {
    architectures: ['Qwen3MoeForCausalLM'],
    head_dim: 16,
    moe_intermediate_size: 48,
    num_experts: 7,
    num_experts_per_tok: 3,
    norm_topk_prob: true,
  },
};

export function hasExperts(config, layer) {
  const sparse = !config.mlp_only_layers?.includes(layer) && (layer + 1) % (config.decoder_sparse_step ?? 1) === 0;
  return sparse && Boolean(config.num_experts_per_tok);
}

/** `add(name, shape, mean, spread)` draws a tensor. Both layouts draw in one order, so they get the same values. */
export function addExperts(config, layer, add, fused) {
  const { hidden_size: hidden, moe_intermediate_size: width = config.intermediate_size } = config;
  const experts = config.num_experts ?? config.num_local_experts;
  const matrix = (name, shape, gain = 1) => add(name, shape, 0, gain / Math.sqrt(shape.at(-1)));
  const granite = config.model_type === 'granitemoe';
  const module = `${layer}.${granite ? 'block_sparse_moe' : 'mlp'}`;
  const router = granite ? `router${fused ? '' : '.layer'}` : 'gate';
  matrix(`${module}.${router}.weight`, [experts, hidden], 1.5);
  if (fused || granite) {
    matrix(`${module}.${fused ? 'experts.gate_up_proj' : 'input_linear.weight'}`, [experts, 2 * width, hidden]);
    matrix(`${module}.${fused ? 'experts.down_proj' : 'output_linear.weight'}`, [experts, hidden, width], 1.5);
    return;
  }
  for (let expert = 0; expert < experts; expert++) {
    for (const part of ['gate', 'up']) matrix(`${module}.experts.${expert}.${part}_proj.weight`, [width, hidden]);
  }
  for (let expert = 0; expert < experts; expert++) {
    matrix(`${module}.experts.${expert}.down_proj.weight`, [hidden, width], 1.5);
  }
}
