import t from 'tap';
import { CHAT, foldChunks, user } from '../../support/http-client.js';
import { byteIds, EOS, scriptedGateway } from '../../support/scripted-gateway.js';
import { CHAT_TOOLS, HERMES_TEMPLATE, hermesCall, LLAMA_TEMPLATE } from '../../support/templates.js';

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
