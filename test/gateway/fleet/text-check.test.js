import { readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { TextCheck } from '#gateway/fleet/text-check.js';
import { findWeightFiles } from '#gateway/fleet/weight-files.js';
import { textDifference } from '#gateway/resources/text/text-difference.js';
import { readModelFacts } from '#worker/ground/hub/model-facts.js';
import { tinyCheckpoint } from '../../support/tiny-checkpoint.js';

const usual = { configStyle: 5, generationConfig: { eos_token_id: [2, 0] } };
const model = tinyCheckpoint(usual);
const served = await readModelFacts(model);
const saved = { ...served.files, 'config.json': readFileSync(join(model, 'config.json'), 'utf8') };
const TEMPLATE = 'chat_template.jinja';

function edited(name, edit) {
  const json = JSON.parse(saved[name]);
  edit(json);
  return { [name]: JSON.stringify(json) };
}
const tokenizer = (edit) => edited('tokenizer.json', edit);
const tokenizerConfig = (fields) => edited('tokenizer_config.json', (json) => Object.assign(json, fields));
const differenceOf = (updated, template = true) => textDifference({ served, updated, template });

t.test('what gives other IDs or stops is named, alone or in a whole folder', async (t) => {
  const cases = [
    [{ [TEMPLATE]: saved[TEMPLATE].replace('assistant', 'model') }, /chat template \(chat_template.jinja/],
    [{ 'additional_chat_templates/tool_use.jinja': '{{ tools }}' }, /chat template/],
    [
      tokenizer(({ model }) => Object.assign(model.vocab, { a: model.vocab.b, b: model.vocab.a })),
      /gives "[ab]" the ID/,
    ],
    [tokenizer(({ model }) => model.merges.reverse()), /tokenizer.json.* other merges/],
    [tokenizer((json) => Object.assign(json, { normalizer: { type: 'NFKC' } })), /other IDs for "café/],
    [tokenizer((json) => json.added_tokens.map((token) => Object.assign(token, { rstrip: true }))), /other IDs/],
    [tokenizerConfig({ pad_token: '<new>' }), /gives "<new>" the ID \d+, not none/],
    [tokenizerConfig({ split_special_tokens: true }), /other IDs/],
    [tokenizerConfig({ eos_token: '<|im_start|>' }), /EOS tokens .* are \[0, 1, 2\], not \[0, 2\]/],
    [{ 'generation_config.json': '{"eos_token_id": 2}' }, /generation_config.json.* are \[2\], not \[0, 2\]/],
    [edited('config.json', (json) => Object.assign(json, { eos_token_id: 9 })), /are \[0, 2, 9\]/],
  ];
  for (const [change, message] of cases) {
    for (const updated of [change, { ...saved, ...change }]) t.match(await differenceOf(updated), message);
  }
  t.match(await differenceOf(tokenizerConfig({ chat_template: 'other' })), /chat template/);
  const { files } = await readModelFacts(tinyCheckpoint({ tokenizer: { addBos: true } }));
  t.match(await differenceOf({ 'tokenizer.json': files['tokenizer.json'] }), /other IDs/);
});

t.test('what only spells the same differently passes', async (t) => {
  for (const change of [
    {},
    { 'config.json': saved['config.json'] },
    { [TEMPLATE]: `{# Saved again. #}${saved[TEMPLATE]}` },
    tokenizerConfig({ chat_template: saved[TEMPLATE], pad_token: '<|im_end|>', padding_side: 'left' }),
    tokenizer((json) => Object.assign(json, { truncation: { max_length: 2, strategy: 'LongestFirst', stride: 0 } })),
    { 'generation_config.json': '{"eos_token_id": [0], "temperature": 0.1}' },
  ]) {
    for (const updated of [change, { ...saved, ...change }]) t.equal(await differenceOf(updated), undefined);
  }
});

t.test("a folder is refused with advice, unless the flag or the gateway's own template makes it moot", async (t) => {
  const folder = tinyCheckpoint({ ...usual, chatTemplate: 'other' });
  const check = async (options) =>
    new TextCheck(options, { described: served }).expectSame(folder, await findWeightFiles(folder, [folder]));
  await t.rejects(check({}), { status: 400, message: /chat_template.jinja.*--ignore-updated-tokenizer/ });
  await t.resolves(check({ chatTemplate: 'own' }));
  rmSync(join(folder, TEMPLATE));
  writeFileSync(join(folder, 'tokenizer.json'), saved['tokenizer.json'].slice(0, 99));
  await t.rejects(check({}), { status: 400, message: /tokenizer.json is truncated/ });
  await t.resolves(check({ ignoreUpdatedTokenizer: true }));
});
