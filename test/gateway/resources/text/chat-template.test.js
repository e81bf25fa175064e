import t from 'tap';
import { render } from '#jinja/render.js';
import { readTextFiles } from '#worker/ground/hub/model-files.js';
import { CHAT, COMPLETIONS, RESPONSES, user } from '../../../support/http-client.js';
import { scriptedGateway } from '../../../support/scripted-gateway.js';
import { HERMES_TEMPLATE, LLAMA_TEMPLATE } from '../../../support/templates.js';
import { tinyCheckpoint } from '../../../support/tiny-checkpoint.js';

const ids = { return_token_ids: true };
const gateway = await scriptedGateway(t, { chatTemplate: HERMES_TEMPLATE });
const promptOf = async (body, client = gateway) => client.decode((await client.ok('/tokenize', body)).tokens);

t.test("values print as they do in Python's json.dumps and str", async (t) => {
  const value = '{"b":1.0,"2":"é<","1":null,"n":[1e3,1e16,0.00001,-0.0,12345678901234567890,0.1],"t":true,"e":{}}';
  const print = (expression) => render({ source: `{{ ${expression} }}`, variables: [`{"v": ${value}}`] });
  const numbers = '[1000.0, 1e+16, 1e-05, -0.0, 12345678901234567890, 0.1]';
  t.equal(print('v | tojson'), `{"b": 1.0, "2": "é<", "1": null, "n": ${numbers}, "t": true, "e": {}}`);
  t.equal(print("v | tojson(separators=(',', ':'))").slice(0, 27), '{"b":1.0,"2":"é<","1":null,');
  t.equal(
    print('v | tojson(ensure_ascii=true, sort_keys=true)').slice(0, 37),
    '{"1": null, "2": "\\u00e9<", "b": 1.0,',
  );
  t.equal(print('[v.b, v.e, [v.t]] | tojson(indent=2)'), '[\n  1.0,\n  {},\n  [\n    true\n  ]\n]');
  t.equal(print('v'), `{'b': 1.0, '2': 'é<', '1': None, 'n': ${numbers}, 't': True, 'e': {}}`);
  t.equal(print('range(1, 6, 2) | join("-")'), '1-3-5');
  t.equal(print('strftime_now("%Y")'), String(new Date().getFullYear()));
});

t.test('tools and arguments reach the template as they were written', async (t) => {
  const schema = '{"b":1.0,"2":"é<","1":null}';
  const call = (args) =>
    `{"role":"assistant","content":null,"tool_calls":[{"function":{"name":"f","arguments":${args}}}]}`;
  const prompt = await promptOf(
    `{"tools":[{"function":{"name":"f","parameters":${schema}}}],"messages":[${call(schema)},${call(JSON.stringify(schema))},${call('""')}]}`,
  );
  t.equal(prompt.split('{"b": 1.0, "2": "é<", "1": null}').length, 4);
  t.match(prompt, '"arguments": {}}');
});

t.test('a template that writes the BOS gets no second one', async (t) => {
  const checkpoint = { tokenizer: { addBos: true }, chatTemplate: '{{ bos_token }}{{ messages[0].content }}' };
  const withBos = await scriptedGateway(t, { checkpoint });
  const expected = [0, ...(await withBos.encode('Hi'))];
  const requests = [
    [CHAT, { messages: [user('Hi')] }],
    [RESPONSES, { input: 'Hi' }],
    [COMPLETIONS, { prompt: expected }],
    [COMPLETIONS, { prompt: 'Hi' }],
  ];
  for (const [path, body] of requests)
    t.strictSame((await withBos.ok(path, { ...body, ...ids })).sglext.prompt_token_ids, expected);
});

t.test('continue_final_message leaves the last message open', async (t) => {
  const body = { messages: [user('Hi'), { role: 'assistant', content: 'Hi is ' }], continue_final_message: true };
  t.match(await promptOf(body), /assistant\nHi is $/);
  t.match(
    await promptOf(body, await scriptedGateway(t, { chatTemplate: LLAMA_TEMPLATE })),
    /assistant\nHi is$/,
    'a template that trims',
  );
  t.equal((await gateway.call(CHAT, { ...body, add_generation_prompt: true })).status, 400);
});

t.test('variables, roles and exceptions', async (t) => {
  const chatTemplate = `{{ raise_exception('No system') if messages[0].role == 'system' else messages[0].role }}
{%- if messages[0].role == 'developer' %}!{% endif %}|{{ reasoning_effort }}|{{ enable_thinking }}|{{ mood }}`;
  const custom = await scriptedGateway(t, { chatTemplate });
  const messages = [{ role: 'developer', content: '{{ 1 + 1 }}' }];
  t.equal(
    await promptOf({ messages, reasoning_effort: 'low', chat_template_kwargs: { mood: 1.5, messages: [] } }, custom),
    'developer!|low|True|1.5',
  );
  t.equal(
    await promptOf(
      { messages, reasoning: { effort: 'high' }, chat_template_kwargs: { enable_thinking: false } },
      custom,
    ),
    'developer!|high|False|',
  );
  t.match(await promptOf({ messages }), '<|im_start|>system\n{{ 1 + 1 }}<|im_end|>');
  const { status, body } = await custom.call(CHAT, { messages: [{ role: 'system', content: 'x' }] });
  t.equal(status, 400);
  t.match(body.error.message, 'No system');
});

t.test('the tokenizer routes have both spellings', async (t) => {
  const tokens = await gateway.encode('Good day<|im_end|>');
  for (const prefix of ['', '/v1']) {
    const reply = await gateway.ok(`${prefix}/tokenize`, { prompt: 'Good day<|im_end|>', return_token_strs: true });
    t.strictSame(reply, { tokens, count: 3, max_model_len: 512, token_strs: ['Good', 'Ġday', '<|im_end|>'] });
    t.strictSame(await gateway.ok(`${prefix}/detokenize`, { tokens }), {
      prompt: 'Good day<|im_end|>',
      text: 'Good day',
    });
  }
  t.strictSame((await gateway.ok('/tokenize', { prompt: ['Good', ''] })).count, [1, 0]);
  t.strictSame((await gateway.ok('/detokenize', { tokens: [tokens, []] })).text, ['Good day', '']);
  t.hasStrict(await gateway.ok('/tokenizer_info'), { eos_token: '<|im_end|>', chat_template: HERMES_TEMPLATE });
  const { data } = await gateway.ok('/v1/models');
  t.equal(data[0].max_model_len, 512);
  t.strictSame(await gateway.ok(`/v1/models/${encodeURIComponent(data[0].id)}`), data[0]);
});

t.test('a long conversation, which is rendered on a thread', async (t) => {
  const content = ' the cat'.repeat(1000);
  t.equal(
    await promptOf({ messages: [user(content)] }),
    `<|im_start|>user\n${content}<|im_end|>\n<|im_start|>assistant\n`,
  );
});

t.test("a folder's template for tools, and tokens that only tokenizer_config.json adds", async (t) => {
  const files = readTextFiles(tinyCheckpoint({ configStyle: 5 }));
  files['additional_chat_templates/tool_use.jinja'] = '<search>{{ tools[0].function.name }}';
  files['tokenizer_config.json'] = '{"added_tokens_decoder": {"484": {"content": "<search>", "special": false}}}';
  const saved = await scriptedGateway(t, { describe: { files } });
  const body = { messages: [user('Hi')], tools: [{ function: { name: 'the' } }] };
  t.strictSame((await saved.ok('/tokenize', body)).tokens, [484, ...(await saved.encode('the'))]);
  t.match(await promptOf({ messages: body.messages }, saved), /^<\|im_start\|>user/);
});
