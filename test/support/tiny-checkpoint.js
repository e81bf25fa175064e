/** Writes Hugging Face checkpoints with seeded random weights, small enough to generate in every test. */

import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { addExperts, hasExperts, MIXTURES } from './tiny-experts.js';
import { GEMMAS, gemmaConfig, gemmaTensors, isGemma } from './tiny-gemma.js';
import {
  addDeltaRule,
  addSharedExpert,
  HYBRIDS,
  hasDeltaRule,
  isHybrid,
  publishedConfig,
  publishedTensors,
} from './tiny-hybrid.js';
import { tinyTokenizer } from './tiny-tokenizer.js';

const CHAT_TEMPLATE = String.raw`{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{- '<|im_start|>assistant\n' }}{%- endif %}`;

const ARCHITECTURES = {
  llama: { architectures: ['LlamaForCausalLM'], head_dim: 16, attention_bias: false, mlp_bias: false },
  qwen2: { architectures: ['Qwen2ForCausalLM'], use_sliding_window: false },
  // As in the real Qwen3 models, the heads together are wider than the hidden state.
  qwen3: { architectures: ['Qwen3ForCausalLM'], head_dim: 16, num_attention_heads: 6, attention_bias: false },
  mistral: { architectures: ['MistralForCausalLM'], head_dim: 16, sliding_window: 70 },
  smollm3: { architectures: ['SmolLM3ForCausalLM'], no_rope_layer_interval: 2, pad_token_id: null },
  ...MIXTURES,
  ...HYBRIDS,
  ...GEMMAS,
};

const DTYPES = {
  F32: { name: 'float32', encode: (values) => values },
  F16: { name: 'float16', encode: (values) => Uint16Array.from(new Uint32Array(values.buffer), float16Bits) },
  BF16: {
    name: 'bfloat16',
    encode: (values) => Uint16Array.from(new Uint32Array(values.buffer), (bits) => bits >>> 16),
  },
};

const LLAMA3_ROPE = {
  rope_type: 'llama3',
  factor: 8,
  low_freq_factor: 1,
  high_freq_factor: 4,
  original_max_position_embeddings: 64,
};

const temporaryFolders = [];
process.on('exit', () => {
  for (const folder of temporaryFolders) rmSync(folder, { recursive: true, force: true });
});

/** A new folder that is removed when the process exits. */
export function temporaryFolder() {
  const folder = mkdtempSync(join(tmpdir(), 'tokenwire-'));
  temporaryFolders.push(folder);
  return folder;
}

/**
 * Writes a checkpoint and returns its folder. The weights depend only on the seed, the shapes and the dtype.
 * `config` overrides config.json, and the shapes follow it. `tokenizer` holds tinyTokenizer's options.
 * `configStyle` is the major version of transformers whose files to imitate. `chatTemplate: null` leaves the template out,
 * and `shards: 0` the weights. `fused` gives experts their names in memory. `edit` changes each tensor.
 */
export function tinyCheckpoint({
  architecture = 'llama',
  seed = 1,
  dtype = 'F32',
  tied = false,
  shards = 1,
  fused = false,
  llama3Rope = false,
  ropeScaling = llama3Rope ? LLAMA3_ROPE : null,
  configStyle = 4,
  config: overrides,
  tokenizer: tokenizerOptions,
  chatTemplate = CHAT_TEMPLATE,
  generationConfig,
  edit = (tensor) => tensor,
  folder = temporaryFolder(),
} = {}) {
  const tokenizer = tinyTokenizer(tokenizerOptions);
  const idOf = (content) => tokenizer.added_tokens.find((token) => token.content === content)?.id;
  const bos = idOf('<s>') === undefined ? '<|endoftext|>' : '<s>';
  const specialIds = { bos_token_id: idOf(bos), eos_token_id: idOf('<|im_end|>') };
  const lastId = Math.max(...Object.values(tokenizer.model.vocab), tokenizer.added_tokens.at(-1).id);
  const config = {
    model_type: architecture,
    hidden_act: 'silu',
    hidden_size: 64,
    intermediate_size: 128,
    num_hidden_layers: 2,
    num_attention_heads: 4,
    num_key_value_heads: 2,
    max_position_embeddings: 512,
    rms_norm_eps: 1e-5,
    tie_word_embeddings: tied,
    // Real checkpoints pad the vocabulary too, so a model can sample an ID that has no text.
    vocab_size: lastId + 1 + 5,
    ...specialIds,
    ...ARCHITECTURES[architecture],
    ...versionedFields(configStyle, DTYPES[dtype].name, ropeScaling),
    ...overrides,
  };

  mkdirSync(folder, { recursive: true });
  writeJson(folder, 'config.json', (isGemma(config) ? gemmaConfig : publishedConfig)(config));
  writeJson(folder, 'generation_config.json', { ...specialIds, ...generationConfig });
  writeJson(folder, 'tokenizer.json', tokenizer);
  writeJson(folder, 'tokenizer_config.json', {
    tokenizer_class: 'PreTrainedTokenizerFast',
    bos_token: bos,
    eos_token: '<|im_end|>',
    clean_up_tokenization_spaces: false,
    ...(configStyle === 4 && chatTemplate && { chat_template: chatTemplate }),
  });
  if (configStyle === 5 && chatTemplate) writeFileSync(join(folder, 'chat_template.jinja'), chatTemplate);
  if (shards > 0) writeShards(folder, randomTensors(config, seed, fused).map(edit), dtype, shards);
  return folder;
}

function versionedFields(configStyle, dtype, scaling) {
  const theta = 5000;
  if (configStyle === 4) return { torch_dtype: dtype, rope_theta: theta, rope_scaling: scaling };
  return { dtype, rope_parameters: { rope_type: 'default', rope_theta: theta, ...scaling } };
}

/** Scaled so that attention is selective and the logits spread by about 2: neither flat nor one-hot. */
function randomTensors(config, seed, fused) {
  const { hidden_size: hidden, intermediate_size: inner, num_attention_heads: heads } = config;
  const headSize = config.head_dim ?? hidden / heads;
  const kvWidth = (config.num_key_value_heads ?? heads) * headSize;
  const qkvBias = config.model_type === 'qwen2' || config.attention_bias;
  const noise = unitNoise(seed);
  const tensors = [];
  const add = (name, shape, mean, spread) => {
    const length = shape.reduce((product, size) => product * size);
    tensors.push({ name, shape, values: new Float32Array(length).map(() => mean + spread * noise()) });
  };
  const norm = (name, size) => add(`${name}.weight`, [size], isHybrid(config) || isGemma(config) ? 0 : 1, 0.2);
  const linear = (name, rows, columns, { gain = 1, bias = false }) => {
    add(`${name}.weight`, [rows, columns], 0, gain / Math.sqrt(columns));
    if (bias) add(`${name}.bias`, [rows], 0, 0.3);
  };
  const attention = (module) => {
    linear(`${module}.q_proj`, heads * headSize * (isHybrid(config) ? 2 : 1), hidden, { gain: 1.5, bias: qkvBias });
    linear(`${module}.k_proj`, kvWidth, hidden, { gain: 1.5, bias: qkvBias });
    linear(`${module}.v_proj`, kvWidth, hidden, { bias: qkvBias });
    linear(`${module}.o_proj`, hidden, heads * headSize, { gain: 0.5, bias: config.attention_bias });
    if (!/^(qwen3|gemma3)/.test(config.model_type)) return;
    norm(`${module}.q_norm`, headSize);
    norm(`${module}.k_norm`, headSize);
  };

  linear('model.embed_tokens', config.vocab_size, hidden, { gain: 2 });
  for (let index = 0; index < config.num_hidden_layers; index++) {
    const layer = `model.layers.${index}`;
    norm(`${layer}.input_layernorm`, hidden);
    if (hasDeltaRule(config, index)) addDeltaRule(config, `${layer}.linear_attn`, add);
    else attention(`${layer}.self_attn`);
    norm(`${layer}.post_attention_layernorm`, hidden);
    for (const side of isGemma(config) ? ['pre', 'post'] : []) norm(`${layer}.${side}_feedforward_layernorm`, hidden);
    if (hasExperts(config, index)) {
      addExperts(config, layer, add, fused);
      if (isHybrid(config)) addSharedExpert(config, `${layer}.mlp.shared_expert`, add);
      continue;
    }
    linear(`${layer}.mlp.gate_proj`, inner, hidden, { bias: config.mlp_bias });
    linear(`${layer}.mlp.up_proj`, inner, hidden, { bias: config.mlp_bias });
    linear(`${layer}.mlp.down_proj`, hidden, inner, { bias: config.mlp_bias });
  }
  norm('model.norm', hidden);
  if (!config.tie_word_embeddings) linear('lm_head', config.vocab_size, hidden, { gain: 2 });
  return (isGemma(config) ? gemmaTensors : publishedTensors)(config, tensors);
}

/** Uniform noise with mean 0 and variance 1, from a linear congruential generator. */
export function unitNoise(seed) {
  let state = Math.imul(seed, 0x9e3779b9);
  return () => {
    state = (Math.imul(state, 1664525) + 1013904223) >>> 0;
    return (state / 2 ** 32 - 0.5) * Math.sqrt(12);
  };
}

/** Truncates a float32's bits. Weights are never large enough to overflow, and subnormals become zero. */
function float16Bits(bits) {
  const sign = (bits >>> 16) & 0x8000;
  const exponent = ((bits >>> 23) & 0xff) - 127 + 15;
  return exponent <= 0 ? sign : sign | (exponent << 10) | ((bits >>> 13) & 0x3ff);
}

function writeShards(folder, tensors, dtype, shards) {
  if (shards === 1) return writeFileSync(join(folder, 'model.safetensors'), safetensors(tensors, dtype));
  const pad = (number) => String(number).padStart(5, '0');
  const weightMap = {};
  for (let shard = 0; shard < shards; shard++) {
    const file = `model-${pad(shard + 1)}-of-${pad(shards)}.safetensors`;
    const members = tensors.filter((_, index) => index % shards === shard);
    for (const { name } of members) weightMap[name] = file;
    writeFileSync(join(folder, file), safetensors(members, dtype));
  }
  writeJson(folder, 'model.safetensors.index.json', { metadata: {}, weight_map: weightMap });
}

export function safetensors(tensors, dtype) {
  const data = tensors.map(({ values }) => Buffer.from(DTYPES[dtype].encode(values).buffer));
  const sized = tensors.map((tensor, at) => ({ ...tensor, bytes: data[at].length }));
  return Buffer.concat([safetensorsHead(sized, dtype), ...data]);
}

/** What comes before the values in a file of these tensors, each of so many `bytes`. */
export function safetensorsHead(tensors, dtype) {
  const header = { __metadata__: { format: 'pt' } };
  let offset = 0;
  for (const { name, shape, bytes } of tensors) {
    header[name] = { dtype, shape, data_offsets: [offset, offset + bytes] };
    offset += bytes;
  }
  const json = JSON.stringify(header);
  const padded = Buffer.from(json.padEnd(Math.ceil(json.length / 8) * 8));
  const length = Buffer.alloc(8);
  length.writeBigUInt64LE(BigInt(padded.length));
  return Buffer.concat([length, padded]);
}

function writeJson(folder, file, value) {
  writeFileSync(join(folder, file), JSON.stringify(value, null, 2));
}
