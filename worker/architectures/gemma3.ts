// Gemma 3's text model. Each branch has a norm on both sides, and the layers with a window have a rotation of their own.
import { z } from 'zod';
import { type Architecture, languageModelName, smallWindow } from './architecture.js';
import { attention } from './blocks/attention.js';
import { gatedMlp } from './blocks/gated-mlp.js';
import { embed, head } from './blocks/vocabulary.js';
import { count, flag, slidingKeys, supported, windowsOf } from './config-keys.js';

const uncapped = z.never('soft-capping is not supported').optional();

const settings = (layers: number) =>
  z
    .object({
      ...slidingKeys(layers),
      sliding_window: count,
      sliding_window_pattern: count.default(6),
      rope_local_base_freq: z.number().positive().default(10_000),
      local_rope: z
        .object({ rope_type: supported('default').optional(), rope_theta: z.number().positive().optional() })
        .optional(),
      query_pre_attn_scalar: z.number().positive().default(256),
      attention_bias: flag,
      hidden_activation: supported('gelu_pytorch_tanh').optional(),
      attn_logit_softcapping: uncapped,
      final_logit_softcapping: uncapped,
      use_bidirectional_attention: z.literal(false, 'only causal attention is supported').optional(),
    })
    .transform((given) => ({
      attentionBias: given.attention_bias,
      attentionScale: given.query_pre_attn_scalar ** -0.5,
      windows: windowsOf(layers, given, (layer) => (layer + 1) % given.sliding_window_pattern > 0),
      localRopeTheta: given.local_rope?.rope_theta ?? given.rope_local_base_freq,
    }));

export const gemma3: Architecture<z.infer<ReturnType<typeof settings>>> = {
  modelTypes: ['gemma3', 'gemma3_text'],
  // The published configs of the models that read images leave out whatever has its default.
  defaults: {
    vocab_size: 262_208,
    hidden_size: 2304,
    intermediate_size: 9216,
    num_hidden_layers: 26,
    num_attention_heads: 8,
    num_key_value_heads: 4,
    head_dim: 256,
    max_position_embeddings: 131_072,
    rope_theta: 1e6,
    sliding_window: 4096,
    tie_word_embeddings: true,
  },
  // transformers 5 keeps a rotation for each type of layer. It never reads hidden_act.
  respell({ hidden_act, rope_scaling, rope_parameters, ...keys }) {
    const { full_attention, sliding_attention } = Object(rope_parameters);
    return { ...keys, rope_parameters: { ...full_attention, ...Object(rope_scaling) }, local_rope: sliding_attention };
  },
  settings,
  tensorName: languageModelName,
  miniature: () => ({ windows: [smallWindow, 0] }),

  build(program, config) {
    const norm = (module: string) => program.norm(module, { offset: 1 });
    const localRope = { theta: config.localRopeTheta, size: config.headSize };
    let hidden = embed(program, { scale: Math.sqrt(config.hiddenSize) });
    for (let index = 0; index < config.layers; index++) {
      const layer = `model.layers.${index}`;
      const window = config.windows?.[index];
      hidden = attention(program, hidden, {
        module: `${layer}.self_attn`,
        norm: norm(`${layer}.input_layernorm`),
        outputNorm: norm(`${layer}.post_attention_layernorm`),
        qkvBias: config.attentionBias,
        outputBias: config.attentionBias,
        headNorms: { offset: 1 },
        scale: config.attentionScale,
        window,
        rotation: window ? program.rotation(localRope) : program.rotation(),
        last: index === config.layers - 1,
      });
      hidden = gatedMlp(program, hidden, {
        module: `${layer}.mlp`,
        norm: norm(`${layer}.pre_feedforward_layernorm`),
        outputNorm: norm(`${layer}.post_feedforward_layernorm`),
        width: config.intermediateSize,
        activation: 'gelu',
      });
    }
    return head(program, hidden, { norm: norm('model.norm') });
  },
};
