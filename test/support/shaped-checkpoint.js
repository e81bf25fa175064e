/** Checkpoints with a real model's shapes, written a piece at a time. Their weights are random and repeat. */
import { closeSync, ftruncateSync, openSync, writeSync } from 'node:fs';
import { join } from 'node:path';
import { headName } from '#worker/architectures/blocks/vocabulary.js';
import { readModelConfig } from '#worker/architectures/config.js';
import { narrow } from '#worker/ground/onnx/floats.js';
import { uniform } from '#worker/model/self-check/generated-model.js';
import { expectedTensors } from '#worker/model/weights/expected-tensors.js';
import { safetensorsHead, tinyCheckpoint } from './tiny-checkpoint.js';

const qwen3 = (hidden_size, intermediate_size, num_hidden_layers, num_attention_heads, tie_word_embeddings) => ({
  architecture: 'qwen3',
  config: {
    ...{ hidden_size, intermediate_size, num_hidden_layers, num_attention_heads, tie_word_embeddings },
    ...{ num_key_value_heads: 8, head_dim: 128, vocab_size: 151_936, max_position_embeddings: 40_960 },
  },
});

export const SHAPES = {
  /** Qwen3-8B's attention and vocabulary, and little else. */
  tiny: qwen3(64, 128, 2, 32, true),
  'qwen3-0.6b': qwen3(1024, 3072, 28, 16, true),
  'qwen3-1.7b': qwen3(2048, 6144, 28, 16, true),
  'qwen3-4b': qwen3(2560, 9728, 36, 32, true),
  'qwen3-8b': qwen3(4096, 12_288, 36, 32, false),
  'granite-1b-a400m': {
    architecture: 'granitemoe',
    config: {
      ...{ hidden_size: 1024, intermediate_size: 512, num_hidden_layers: 24, num_local_experts: 32 },
      ...{ num_experts_per_tok: 8, num_attention_heads: 16, num_key_value_heads: 8 },
      ...{ vocab_size: 49_155, max_position_embeddings: 131_072, tie_word_embeddings: true },
    },
  },
  'qwen3.5-0.8b': {
    architecture: 'qwen3_5_text',
    config: {
      ...{ hidden_size: 1024, intermediate_size: 3584, num_hidden_layers: 24, full_attention_interval: 4 },
      ...{ num_attention_heads: 8, num_key_value_heads: 2, head_dim: 256, partial_rotary_factor: 0.25 },
      ...{ linear_num_key_heads: 16, linear_num_value_heads: 16, linear_key_head_dim: 128, linear_value_head_dim: 128 },
      ...{ vocab_size: 248_320, max_position_embeddings: 262_144, tie_word_embeddings: true },
    },
  },
};

/** Writes it in bfloat16, and returns its folder. With `zeros` the weights are a hole in the file, and take no disk. */
export function shapedCheckpoint(shape, { zeros = false, config: overrides } = {}) {
  const { architecture, config } = SHAPES[shape];
  const folder = tinyCheckpoint({ architecture, dtype: 'BF16', config: { ...config, ...overrides }, shards: 0 });
  const shapes = expectedTensors(readModelConfig(folder));
  if (readModelConfig(folder).tiedEmbeddings) shapes.delete(headName);
  const tensors = [...shapes].map(([name, { shape: dimensions }]) => ({
    name,
    shape: dimensions,
    bytes: dimensions.reduce((bytes, length) => bytes * length, 2),
  }));
  const file = openSync(join(folder, 'model.safetensors'), 'w');
  let end = writeSync(file, safetensorsHead(tensors, 'BF16'));
  const ones = narrow('bfloat16', new Float32Array(2 ** 14).fill(1));
  // Its length is a prime, so that no two rows are the same.
  const noise = narrow(
    'bfloat16',
    uniform(1, 1_000_003).map((value) => 0.07 * (value - 0.5)),
  );
  for (const { name, bytes } of tensors) {
    const piece = name.includes('norm') ? ones : noise;
    for (let at = 0; !zeros && at < bytes; )
      at += writeSync(file, piece, 0, Math.min(piece.length, bytes - at), end + at);
    end += bytes;
  }
  ftruncateSync(file, end);
  closeSync(file);
  return folder;
}
