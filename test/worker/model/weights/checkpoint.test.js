import { copyFileSync, readFileSync, rmSync, statSync, truncateSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { embeddingName, headName } from '#worker/architectures/blocks/vocabulary.js';
import { readModelConfig } from '#worker/architectures/config.js';
import { listTensors } from '#worker/ground/checkpoint/safetensors.js';
import { openSource } from '#worker/ground/checkpoint/source.js';
import { byteLength } from '#worker/ground/onnx/tensor.js';
import { configOfUpdate, openWeights } from '#worker/model/weights/base.js';
import { safetensorsHead, tinyCheckpoint } from '../../../support/tiny-checkpoint.js';

const config = readModelConfig(tinyCheckpoint());
const checkSameModel = (folder, running) => configOfUpdate(openSource({ folder }), running);

function readAll(folder, against = config) {
  return [...openWeights(openSource({ folder }), against)].map(([name, weight]) => {
    const bytes = Buffer.alloc(byteLength(weight));
    weight.read(bytes, 0);
    return [name, bytes.toString('base64')];
  });
}

function edited(options, edit) {
  const folder = tinyCheckpoint(options);
  const file = join(folder, 'model.safetensors');
  const bytes = readFileSync(file);
  edit(bytes);
  writeFileSync(file, bytes);
  return folder;
}

t.test('the files of transformers 4 and 5 give one configuration', async (t) => {
  const [four, five] = [4, 5].map((configStyle) => readModelConfig(tinyCheckpoint({ configStyle, llama3Rope: true })));
  t.same(four, five);
  t.match(four, { ropeTheta: 5000, llama3Rope: { factor: 8 }, heads: 4, kvHeads: 2, headSize: 16 });
});

t.test('an unsupported architecture or setting is named', async (t) => {
  for (const [overrides, message] of [
    [{ model_type: 'gpt2' }, /model_type: "gpt2" is not supported/],
    [{ architectures: ['LlamaForSequenceClassification'] }, /LlamaForSequenceClassification/],
    [{ hidden_act: 'gelu' }, /hidden_act: "gelu"/],
    [{ rope_scaling: { type: 'longrope', factor: 4 } }, /rope_scaling.type: "longrope"/],
    [{ model_type: 'gemma3_text', final_logit_softcapping: 30 }, /final_logit_softcapping/],
    [{ rope_parameters: { rope_type: 'dynamic' } }, /rope_parameters.rope_type: "dynamic"/],
    [{ rope_scaling: { rope_type: 'llama3', factor: 8 } }, /low_freq_factor/],
    [{ partial_rotary_factor: 0.5 }, /partial_rotary_factor/],
    [{ use_sliding_window: true }, /use_sliding_window/],
    [{ quantization_config: { bits: 4 } }, /quantization_config/],
    [{ is_causal: false }, /is_causal/],
    [{ head_dim: 24 }, /head_dim: 24/],
    [{ num_key_value_heads: 3 }, /num_key_value_heads/],
  ]) {
    t.throws(() => readModelConfig(tinyCheckpoint({ config: overrides })), message);
  }
});

t.test('a key that is left out has the default of its architecture, and a null switches it off', async (t) => {
  const read = (architecture, config) => readModelConfig(tinyCheckpoint({ architecture, config }));
  t.same(read('mistral', { sliding_window: undefined }).windows, [4096, 4096]);
  t.equal(read('mistral', { sliding_window: null }).windows, undefined);
  t.equal(read('qwen2', { sliding_window: 9, max_window_layers: 0 }).windows, undefined);
  const omitted = { rope_theta: undefined, tie_word_embeddings: undefined, no_rope_layer_interval: undefined };
  t.match(read('smollm3', { ...omitted, num_hidden_layers: 8 }), {
    ropeTheta: 2e6,
    tiedEmbeddings: true,
    unrotatedLayers: [3, 7],
  });
  const yarn = { type: 'yarn', factor: 4, original_max_position_embeddings: 512 };
  t.equal(read('qwen3', { rope_scaling: yarn }).maxPositions, 2048);
  t.throws(() => checkSameModel(tinyCheckpoint({ architecture: 'mistral' }), config), /windows is \[70,70\], not none/);
});

t.test('one file, shards, and shards without an index hold the same weights', async (t) => {
  const expected = readAll(tinyCheckpoint());
  const folder = tinyCheckpoint({ shards: 3 });
  t.same(readAll(folder), expected);
  rmSync(join(folder, 'model.safetensors.index.json'));
  t.same(readAll(folder), expected);
  copyFileSync(join(folder, 'model-00001-of-00003.safetensors'), join(folder, 'old.safetensors'));
  t.throws(() => readAll(folder), /is in both .*old.safetensors/);
});

t.test('a tied model has one matrix, unless its head differs by as much as a bit', async (t) => {
  // Large enough to be compared in several parts.
  const options = { config: { vocab_size: 20_000 } };
  const tied = { ...config, vocabSize: 20_000, tiedEmbeddings: true };
  const { 'model.embed_tokens.weight': from, [headName]: to } = Object.fromEntries(
    listTensors(tinyCheckpoint(options)),
  );
  const copy = (bytes) => bytes.copy(bytes, to.offset, from.offset, from.offset + from.bytes);
  const [copied, single] = [edited(options, copy), tinyCheckpoint({ ...options, tied: true })];
  const matrices = (folder) => {
    const weights = openWeights(openSource({ folder }), tied);
    return new Set([weights.get(embeddingName), weights.get(headName)]).size;
  };
  t.same([copied, single].map(matrices), [1, 1]);
  t.same(readAll(copied, tied), readAll(single, tied));
  const lastBitOff = edited(options, (bytes) => {
    copy(bytes);
    bytes[to.offset + to.bytes - 4] ^= 1;
  });
  t.equal(matrices(lastBitOff), 2);
});

t.test('another config.json may differ only in what changes no number', async (t) => {
  const check = (options) => () => checkSameModel(tinyCheckpoint(options), config);
  t.doesNotThrow(check({ configStyle: 5, dtype: 'BF16', config: { max_position_embeddings: 64, use_cache: false } }));
  t.throws(check({ config: { rope_theta: 1e6 } }), /ropeTheta is 1000000, not 5000/);
  t.throws(check({ config: { rms_norm_eps: 1e-6 } }), /normEpsilon/);
  t.throws(check({ llama3Rope: true }), /llama3Rope is .*, not none/);
  t.throws(() => checkSameModel(tinyCheckpoint(), { ...config, llama3Rope: { factor: 8 } }), /llama3Rope is none/);
  t.throws(check({ config: { num_attention_heads: 2, num_key_value_heads: 1, head_dim: 32 } }), /heads is 2, not 4/);
  t.throws(check({ config: { hidden_act: 'gelu' } }), /hidden_act/);
  t.same(check({ tied: true })(), { ...config, tiedEmbeddings: true });
});

t.test('a missing or damaged file is named', async (t) => {
  const folder = tinyCheckpoint({ shards: 2 });
  const shard = join(folder, 'model-00002-of-00002.safetensors');
  for (const size of [statSync(shard).size - 1, 100, 0]) {
    truncateSync(shard, size);
    t.throws(() => readAll(folder), /00002-of-00002.safetensors is truncated/);
  }
  writeFileSync(shard, 'version https://git-lfs.github.com/spec/v1\n');
  t.throws(() => readAll(folder), /00002-of-00002.safetensors is not a safetensors file/);
  rmSync(shard);
  t.throws(() => readAll(folder), /00002-of-00002.safetensors is missing/);
  t.throws(() => readAll(t.testdir()), /has no model.safetensors/);
  t.throws(() => readAll(edited({}, (bytes) => bytes.write('[', 8))), /no valid safetensors header/);
});

t.test('a tensor that does not fit the model is named', async (t) => {
  const other = (overrides) => () => readAll(tinyCheckpoint({ config: overrides }));
  t.throws(other({ num_hidden_layers: 1 }), /lacks the tensor model.layers.1.input_layernorm.weight/);
  t.throws(other({ num_hidden_layers: 3 }), /has the tensor model.layers.2.input_layernorm.weight/);
  t.throws(other({ intermediate_size: 96 }), /gate_proj.weight .* has shape \[96,64\], but the model needs \[128,64\]/);
  t.throws(() => readAll(edited({}, (bytes) => bytes.write('I32', bytes.indexOf('F32')))), /embed_tokens.* dtype I32/);
  for (const [dtype, infinity, largest] of [
    ['F32', 0x7f80, 0x7f7f],
    ['BF16', 0xff80, 0xff7f],
    ['F16', 0x7c00, 0x7bff],
  ]) {
    const ending = (bits) => edited({ dtype }, (bytes) => bytes.writeUInt16LE(bits, bytes.length - 2));
    t.throws(() => readAll(ending(infinity)), /lm_head.weight .* non-finite/);
    t.doesNotThrow(() => readAll(ending(largest)));
    if (dtype === 'F32') continue;
    const inLowHalf = edited({ dtype }, (bytes) => bytes.writeUInt16LE(infinity, bytes.length - 4));
    t.throws(() => readAll(inLowHalf), /non-finite/);
    const odd = { dtype, config: { hidden_size: 63, vocab_size: 301 } };
    const inOddEnd = edited(odd, (bytes) => bytes.writeUInt16LE(infinity, bytes.length - 2));
    t.throws(() => readAll(inOddEnd, readModelConfig(inOddEnd)), /non-finite/);
  }
});

t.test("what changes no arithmetic loads: a trainer's class, its wrappers' names and another head", async (t) => {
  t.same(readModelConfig(tinyCheckpoint({ config: { architectures: ['FSDPLlamaForCausalLM'] } })), config);
  const renamed = (rename, extra) => {
    const folder = tinyCheckpoint();
    const [file, stored] = [join(folder, 'model.safetensors'), [...listTensors(folder)]];
    const tensors = [
      ...stored.map(([name, tensor]) => ({ ...tensor, name: rename(name) })),
      { name: extra, shape: [1], bytes: 4 },
    ];
    writeFileSync(
      file,
      Buffer.concat([
        safetensorsHead(tensors, 'F32'),
        readFileSync(file).subarray(stored[0][1].offset),
        Buffer.alloc(4),
      ]),
    );
    return folder;
  };
  for (const rename of [
    (name) => `_orig_mod.${name}`,
    (name) => `module.pretrained_model.${name.replace('.mlp', '._checkpoint_wrapped_module.mlp')}`,
    (name) => name.replace('model.', ''),
  ]) {
    t.same(readAll(renamed(rename, 'v_head.summary.weight')), readAll(tinyCheckpoint()));
  }
  for (const extra of ['lm_head.bias', 'model.layers.0.mlp.up_proj.lora_A.weight'])
    t.throws(() => readAll(renamed(String, extra)), { message: extra });
  const adapted = tinyCheckpoint();
  writeFileSync(join(adapted, 'adapter_config.json'), '{}');
  t.throws(() => readAll(adapted), /adapter_config.json/);
});
