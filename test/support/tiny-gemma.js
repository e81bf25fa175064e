/** Gemma 3's part of a tiny checkpoint. The type without `_text` is laid out as the models that read images are published. */

const LAYERS = {
  head_dim: 32,
  hidden_act: undefined,
  query_pre_attn_scalar: 24,
  sliding_window: 70,
  sliding_window_pattern: 2,
  rope_local_base_freq: 300,
};

export const GEMMAS = {
  gemma3: { architectures: ['Gemma3ForConditionalGeneration'], ...LAYERS },
  gemma3_text: { architectures: ['Gemma3ForCausalLM'], ...LAYERS },
};

export const isGemma = (config) => Object.hasOwn(GEMMAS, config.model_type);

export function gemmaConfig({ architectures, ...text }) {
  if (text.model_type !== 'gemma3') return { architectures, ...text };
  const { model_type, tie_word_embeddings, eos_token_id } = text;
  const vision_config = { hidden_size: 8, intermediate_size: 8, num_hidden_layers: 1, num_attention_heads: 1 };
  const text_config = { ...text, model_type: 'gemma3_text' };
  return { architectures, model_type, tie_word_embeddings, eos_token_id, text_config, vision_config };
}

export function gemmaTensors(config, tensors) {
  if (config.model_type !== 'gemma3') return tensors;
  const name = 'multi_modal_projector.mm_soft_emb_norm.weight';
  return [
    ...tensors.map((tensor) => ({ ...tensor, name: `language_model.${tensor.name}` })),
    { name, shape: [8], values: new Float32Array(8) },
  ];
}
