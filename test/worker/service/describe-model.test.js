import { copyFileSync, readFileSync, rmSync, truncateSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { readModelFacts } from '#worker/ground/hub/model-facts.js';
import { arithmeticDigest } from '#worker/model/weights/arithmetic-digest.js';
import { weightsDigest } from '#worker/model/weights/weights-digest.js';
import { describeModel } from '#worker/service/describe-model.js';
import { tinyCheckpoint } from '../../support/tiny-checkpoint.js';

const describe = async (folder, maxModelLen = 512, plugins = []) =>
  describeModel(folder, await readModelFacts(folder), { maxModelLen }, plugins, {
    arithmetic: arithmeticDigest(folder),
    startingWeights: weightsDigest(folder),
  });

t.test("EOS tokens come from all three files, the tokenizer's first", async (t) => {
  const folder = tinyCheckpoint({
    configStyle: 5,
    config: { eos_token_id: 9 },
    generationConfig: { eos_token_id: [0, 2, 1e6] },
  });
  const description = await describe(folder);
  t.same(description.eosTokenIds, [2, 0, 9]);
  t.match(description, { modelType: 'llama', architectures: ['LlamaForCausalLM'] });
  t.same(Object.keys(description.files), [
    'tokenizer.json',
    'tokenizer_config.json',
    'chat_template.jinja',
    'generation_config.json',
  ]);

  writeFileSync(join(folder, 'tokenizer_config.json'), '\ufeff{}');
  writeFileSync(join(folder, 'special_tokens_map.json'), '{"eos_token": {"content": "<|im_start|>"}}');
  t.same((await describe(folder)).eosTokenIds, [1, 0, 2, 9]);
});

t.test("a config that leaves the vocabulary's size out has the embedding's", async (t) => {
  const folder = tinyCheckpoint({ architecture: 'gemma3', config: { vocab_size: 700 } });
  const file = join(folder, 'config.json');
  writeFileSync(file, readFileSync(file, 'utf8').replace('"vocab_size": 700,', ''));
  t.equal((await describe(folder)).vocabSize, 700);
});

t.test("a null at the top of config.json hides nothing of text_config's", async (t) => {
  const config = { eos_token_id: 9, num_hidden_layers: 2, num_experts: 4, num_experts_per_tok: 2 };
  const folder = tinyCheckpoint({ architecture: 'qwen3_5_moe', config, generationConfig: {}, shards: 0 });
  const file = join(folder, 'config.json');
  const nulls = Object.fromEntries(Object.keys(config).map((key) => [key, null]));
  writeFileSync(file, JSON.stringify({ ...JSON.parse(readFileSync(file, 'utf8')), ...nulls }));
  const { eosTokenIds, routing } = await readModelFacts(folder);
  t.ok(eosTokenIds.includes(9));
  t.same(routing, { layers: 2, perToken: 2, experts: 4 });
});

t.test('the fingerprint covers what a request means, and not the weights, the path or the context', async (t) => {
  const folder = tinyCheckpoint();
  const { fingerprint } = await describe(folder);
  t.equal((await describe(tinyCheckpoint({ seed: 2, dtype: 'BF16' }), 256)).fingerprint, fingerprint);
  for (const other of [
    describe(tinyCheckpoint({ chatTemplate: 'other' })),
    describe(tinyCheckpoint({ generationConfig: { top_k: 1 } })),
    describe(folder, 512, ['thinking-budget']),
  ]) {
    t.not((await other).fingerprint, fingerprint);
  }
});

t.test('the digests follow every value and the arithmetic, and not the files', async (t) => {
  const digests = (options) => {
    const folder = tinyCheckpoint(options);
    return [weightsDigest(folder), arithmeticDigest(folder)];
  };
  const usual = digests();
  const same = (options) => digests(options).map((digest, at) => digest === usual[at]);
  const lastValue = (tensor) =>
    /embed_tokens/.test(tensor.name) ? { ...tensor, values: tensor.values.with(-1, 9) } : tensor;
  t.same(same({ shards: 3, configStyle: 5 }), [true, true]);
  for (const options of [{ seed: 2 }, { dtype: 'BF16' }, { edit: lastValue }]) t.same(same(options), [false, true]);
  t.same(same({ config: { rope_theta: 100 } }), [true, false]);
  for (const architecture of ['granitemoe', 'qwen3_moe']) {
    t.same(digests({ architecture, fused: true }), digests({ architecture }));
    const edit = (tensor) =>
      /output_linear|6\.up_proj/.test(tensor.name) ? { ...tensor, values: tensor.values.with(-1, 9) } : tensor;
    t.not(digests({ architecture, edit })[0], digests({ architecture })[0]);
  }

  const unknown = (config) => arithmeticDigest(tinyCheckpoint({ config: { model_type: 'unknown', ...config } }));
  t.equal(unknown({ transformers_version: '9' }), unknown());
  t.not(unknown({ num_experts: 4 }), unknown());
});

t.test('a folder that holds the files of two saves is refused', async (t) => {
  for (const [shards, stale] of [
    [2, 1],
    [1, 2],
    [2, 3],
  ]) {
    const [folder, old] = [tinyCheckpoint({ shards }), tinyCheckpoint({ shards: stale, seed: 2 })];
    const name = stale === 1 ? 'model.safetensors' : `model-00001-of-0000${stale}.safetensors`;
    copyFileSync(join(old, name), join(folder, name));
    t.throws(() => weightsDigest(folder), new RegExp(`holds two checkpoints.*${name}`));
  }
  const [folder, index] = [tinyCheckpoint(), 'model.safetensors.index.json'];
  copyFileSync(join(tinyCheckpoint({ shards: 2 }), index), join(folder, index));
  t.equal(weightsDigest(folder), weightsDigest(tinyCheckpoint()), 'but an index without its shards is harmless');
});

t.test('a missing or truncated file is named', async (t) => {
  const folder = tinyCheckpoint();
  const file = join(folder, 'tokenizer.json');
  truncateSync(file, readFileSync(file).length >> 1);
  await t.rejects(describe(folder), /tokenizer.json is truncated/);
  rmSync(file);
  await t.rejects(describe(folder), /has no tokenizer.json/);
});
