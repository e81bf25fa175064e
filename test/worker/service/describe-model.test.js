import { readFileSync, rmSync, truncateSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { weightsDigest } from '#worker/checkpoint/weights-digest.js';
import { readModelFacts } from '#worker/hub/model-facts.js';
import { describeModel } from '#worker/service/describe-model.js';
import { tinyCheckpoint } from '../../support/tiny-checkpoint.js';

const describe = async (folder, maxModelLen = 512, plugins = []) =>
  describeModel(folder, await readModelFacts(folder), { maxModelLen }, plugins, weightsDigest(folder));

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

t.test(
  'the digest of the starting weights follows their values and their arithmetic, and not their files',
  async (t) => {
    const digest = async (options) => (await describe(tinyCheckpoint(options))).startingWeights;
    const usual = await digest();
    t.equal(await digest({ shards: 3, configStyle: 5 }), usual);
    for (const options of [{ seed: 2 }, { dtype: 'BF16' }, { config: { rope_theta: 100 } }]) {
      t.not(await digest(options), usual);
    }
  },
);

t.test('a missing or truncated file is named', async (t) => {
  const folder = tinyCheckpoint();
  const file = join(folder, 'tokenizer.json');
  truncateSync(file, readFileSync(file).length >> 1);
  await t.rejects(describe(folder), /tokenizer.json is truncated/);
  rmSync(file);
  await t.rejects(describe(folder), /has no tokenizer.json/);
});
