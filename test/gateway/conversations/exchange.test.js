import t from 'tap';
import { constraintsRig } from '../../support/grammar-walks.js';
import { CHAT, foldChunks, RESPONSES, user } from '../../support/http-client.js';
import { byteIds, EOS, scriptedGateway } from '../../support/scripted-gateway.js';
import { CHAT_TOOLS, HERMES_TEMPLATE, hermesCall, LLAMA_TEMPLATE } from '../../support/templates.js';
import { tinyTokenizer } from '../../support/tiny-tokenizer.js';

const start = (t, chatTemplate, options) =>
  scriptedGateway(t, { checkpoint: { chatTemplate }, describe: { maxModelLen: 2048 }, ...options });
const gateway = await start(t, HERMES_TEMPLATE);
const request = { messages: [user('Hi')], tools: CHAT_TOOLS, logprobs: true, return_token_ids: true };

async function answer(text, fields, client = gateway) {
  client.say([...(await client.encode(text)), EOS]);
  return (await client.ok(CHAT, { ...request, ...fields })).choices[0];
}

t.test('interleaved choices keep their own parsers, IDs and logprobs', async (t) => {
  const scripts = [
    [...byteIds(hermesCall('ping')), EOS],
    [...(await gateway.encode('<think>easy</think>Pear')), EOS],
  ];
  gateway.say((choice) => scripts[choice]);
  const chunks = await gateway.stream(CHAT, { ...request, n: 2, stream_options: { include_usage: true } });
  const [call, prose] = foldChunks(chunks);
  t.hasStrict(call, {
    finish_reason: 'tool_calls',
    message: { tool_calls: [{ type: 'function', function: { name: 'ping', arguments: '{}' } }] },
  });
  t.strictSame(prose.message, { role: 'assistant', content: 'Pear', reasoning_content: 'easy', reasoning: 'easy' });
  t.strictSame([call.token_ids, prose.token_ids], scripts);
  t.strictSame(
    [call, prose].map((choice) => choice.logprobs.content.length),
    scripts.map((ids) => ids.length),
  );
  t.equal(chunks.at(-1).usage.reasoning_tokens, (await gateway.encode('<think>easy</think>')).length);
});

t.test('tool_choice decides what is parsed', async (t) => {
  const text = hermesCall('ping');
  t.equal((await answer(text)).message.content, null);
  t.equal((await answer(text, { return_meta_info: true })).message.content, '');
  t.hasStrict(await answer(text, { tool_choice: 'none' }), { finish_reason: 'stop', message: { content: text } });
  const onlyWeather = { type: 'allowed_tools', allowed_tools: { mode: 'auto', tools: [CHAT_TOOLS[1]] } };
  t.equal((await answer(text, { tool_choice: onlyWeather })).message.content, text);
  const { body } = await gateway.call(CHAT, {
    ...request,
    tool_choice: { type: 'function', function: { name: 'nope' } },
  });
  t.equal(body.error.param, 'tool_choice');
});

t.test('the format comes from the template, unless a flag names it', async (t) => {
  const bare = '{"name": "ping", "parameters": {}}';
  t.equal((await answer(bare, {}, await start(t, LLAMA_TEMPLATE))).finish_reason, 'tool_calls');
  t.equal((await answer(bare)).message.content, bare);
  t.equal(
    (await answer(bare, {}, await start(t, HERMES_TEMPLATE, { toolCallParser: 'llama3_json' }))).finish_reason,
    'tool_calls',
  );
  const raw = `<think>a</think>${hermesCall('ping')}`;
  t.equal(
    (await answer(raw, {}, await start(t, HERMES_TEMPLATE, { toolCallParser: 'none', reasoningParser: 'none' })))
      .message.content,
    raw,
  );
});

t.test('tools that the template ignores are refused', async (t) => {
  const { status, body } = await (await scriptedGateway(t)).call(CHAT, request);
  t.strictSame([status, body.error.param], [400, 'tools']);
});

t.test('reasoning that the prompt opens is parsed', async (t) => {
  const opened = await start(t, `${HERMES_TEMPLATE}<think>\n\n`);
  const choice = await answer('hm</think>7', { tools: [], regex: '\\d' }, opened);
  t.hasStrict(choice.message, { reasoning: 'hm', content: '7' });
});

t.test("gpt-oss's channels, whose markers are special tokens, are parsed in every dialect", async (t) => {
  const controls = ['<|channel|>', '<|message|>', '<|end|>', '<|start|>', '<|constrain|>'];
  const chatTemplate = '{# <|channel|>analysis <|channel|>commentary <|end|> #}{{ tools | length }}<|start|>assistant';
  const client = await scriptedGateway(t, { checkpoint: { chatTemplate, tokenizer: { controls } } });
  const reasoning = '<|channel|>analysis<|message|>hm<|end|>';
  const said = (channel, text) => `<|start|>assistant<|channel|>${channel}<|message|>${text}`;
  const final = await answer(reasoning + said('final', '7'), {}, client);
  t.hasStrict(final, { finish_reason: 'stop', message: { reasoning: 'hm', content: '7' } });
  t.equal((await answer('<|channel|>final<|message|>7', {}, client)).message.content, '7');

  const call = said('commentary to=functions.ping <|constrain|>json', '{}');
  t.hasStrict((await answer(`${reasoning}${said('commentary', 'So')}<|end|>${call}`, {}, client)).message, {
    reasoning: 'hm',
    content: 'So',
    tool_calls: [{ function: { name: 'ping', arguments: '{}' } }],
  });
  const { output, usage } = await client.ok(RESPONSES, { input: 'Hi', tools: [{ type: 'function', name: 'ping' }] });
  t.hasStrict(output, [{ content: [{ text: 'hm' }] }, { content: [{ text: 'So' }] }, { name: 'ping' }]);
  t.equal(usage.output_tokens_details.reasoning_tokens, (await client.encode(reasoning)).length);
  const tools = [{ name: 'ping', input_schema: { type: 'object' } }];
  const { content } = await client.ok('/v1/messages', {
    model: 'default',
    messages: [user('Hi')],
    tools,
    max_tokens: 200,
  });
  t.hasStrict(content, [{ thinking: 'hm' }, { text: 'So' }, { name: 'ping', input: {} }]);

  await client.ok(CHAT, { ...request, thinking_token_budget: 3, regex: '7' });
  const { sampling, grammar } = client.lastSubmission();
  t.hasStrict(sampling.reasoning, { open: '<|channel|>analysis<|message|>', close: '<|end|>' });
  const { prepare, allowed, idOf, accepts } = await constraintsRig(t, { tokenizer: { controls } });
  t.ok(await accepts(grammar, reasoning + said('final', '7')), 'a format holds in the final channel');
  t.ok(await accepts(grammar, reasoning + call), 'beside the calls');
  t.notOk(await accepts(grammar, '7'));
  const [constraint] = await prepare({ grammar, sampling: { thinkingBudget: 3, reasoning: sampling.reasoning } });
  const ids = await client.encode('<|channel|>analysis<|message|>');
  t.ok(allowed(await constraint.next([])).includes(ids[0]), 'a grammar allows its own special tokens');
  t.notOk(allowed(await constraint.next(ids)).includes(idOf('<|im_start|>')), 'and no others');
  t.strictSame(allowed(await constraint.next([...ids, ...byteIds('abc')])), [idOf('<|end|>')], 'the budget closes it');
  constraint.dispose();
});

t.test("calls have the IDs that Mistral's and Kimi's templates need", async (t) => {
  const checks =
    "{% for m in messages if m.role == 'tool' and m.tool_call_id|length != 9 %}{{ raise_exception('9') }}{% endfor %}";
  const mistral = await start(t, `{# [TOOL_CALLS] [ARGS] #}{{ tools | length }}${checks}`);
  const idsOf = ({ message }) => message.tool_calls.map(({ id }) => id);
  const ids = idsOf(await answer('[TOOL_CALLS]ping[ARGS]{}[TOOL_CALLS]ping[ARGS]{}', {}, mistral));
  t.match([...new Set(ids)].join(), /^[a-zA-Z0-9]{9},[a-zA-Z0-9]{9}$/);
  const messages = [
    user('Hi'),
    {
      role: 'assistant',
      tool_calls: [{ id: 'call_1', type: 'function', function: { name: 'ping', arguments: '{}' } }],
    },
    { role: 'tool', tool_call_id: 'call_1', content: 'pong' },
  ];
  t.equal((await answer('a', { messages }, mistral)).message.content, 'a', "a client's own IDs are made to fit");

  const kimi = await start(t, '{# <|tool_calls_section_begin|> #}{{ tools | length }}');
  const call = (id) => `<|tool_call_begin|>${id}<|tool_call_argument_begin|>{}<|tool_call_end|>`;
  const calls = await answer(call('functions.ping:5') + call('functions.ping'), { messages }, kimi);
  t.strictSame(idsOf(calls), ['functions.ping:5', 'functions.ping:2']);
});

t.test("a turn that ends with the wrong role's header gets the right one too", async (t) => {
  const chatTemplate =
    '{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}';
  const controls = ['<|user|>', '<|tool|>'];
  const eosTokenIds = tinyTokenizer({ controls })
    .added_tokens.slice(-2)
    .map(({ id }) => id);
  const client = await scriptedGateway(t, {
    checkpoint: { chatTemplate, tokenizer: { controls } },
    describe: { eosTokenIds },
  });
  for (const [end, between] of [
    ['<|user|>', '<|user|>'],
    ['<|tool|>', '<|tool|><|user|>'],
  ]) {
    client.say(await client.encode(`a${end}`));
    const turn = (...messages) =>
      client.ok(`/sessions/s${between.length}${CHAT}`, { messages, return_token_ids: true });
    const { choices } = await turn(user('Hi'));
    const next = await turn(user('Hi'), choices[0].message, user('So'));
    t.equal(await client.decode(next.prompt_token_ids), `<|user|>Hi<|assistant|>a${between}So<|assistant|>`);
  }
});
