import { Redis } from 'ioredis';
import OpenAI from 'openai';
import t from 'tap';
import { CHAT, RESPONSES, user } from '../../../support/http-client.js';
import { until } from '../../../support/processes.js';
import { needsRedis, startRedis } from '../../../support/redis.js';
import { byteIds, EOS, scriptedGateway } from '../../../support/scripted-gateway.js';
import { CHAT_TOOLS, HERMES_TEMPLATE, hermesCall, RESPONSE_TOOLS } from '../../../support/templates.js';

const settings = { checkpoint: { chatTemplate: HERMES_TEMPLATE }, describe: { maxModelLen: 2048 } };
const gateway = await scriptedGateway(t, settings);
const { responses } = new OpenAI({ baseURL: `${gateway.url}/v1`, apiKey: 'none' });
const ids = { return_token_ids: true };
const say = async (text) => gateway.say([...(await gateway.encode(text)), EOS]);

t.test("the SDK's stream helper follows reasoning, text and calls", async (t) => {
  await say(
    `<think>\neasy\n</think>\n\nLet me see.\n${hermesCall('weather', '{"city": "Oslo"}')}\n${hermesCall('ping')}`,
  );
  const stream = responses.stream({ input: 'Hi', tools: RESPONSE_TOOLS, ...ids });
  const events = [];
  for await (const event of stream) events.push(event);
  const response = await stream.finalResponse();
  t.match(response.output, [
    { type: 'reasoning', content: [{ type: 'reasoning_text', text: 'easy' }] },
    { type: 'message', status: 'completed', content: [{ type: 'output_text', text: 'Let me see.' }] },
    { type: 'function_call', name: 'weather', arguments: '{"city": "Oslo"}' },
    { type: 'function_call', name: 'ping', arguments: '{}' },
  ]);
  t.equal(
    response.usage.output_tokens_details.reasoning_tokens,
    (await gateway.encode('<think>\neasy\n</think>')).length,
  );
  t.strictSame(
    events.map((event) => event.sequence_number),
    events.map((_, index) => index),
  );
  const item = (...inside) => ['output_item.added', ...inside, 'output_item.done'];
  const content = (name) => item('content_part.added', `${name}.delta`, `${name}.done`, 'content_part.done');
  const call = item('function_call_arguments.delta', 'function_call_arguments.done');
  t.strictSame(
    events.map((event) => event.type.replace('response.', '')).filter((type, index, all) => type !== all[index - 1]),
    ['created', 'in_progress', ...content('reasoning_text'), ...content('output_text'), ...call, ...call, 'completed'],
  );
});

t.test('a response that is cut short is incomplete', async (t) => {
  gateway.say(byteIds('abcdef'));
  const last = (
    await gateway.stream(RESPONSES, { input: 'Hi', max_output_tokens: 3, enable_response_messages: true })
  ).at(-1);
  t.equal(last.type, 'response.incomplete');
  t.hasStrict(last.response, {
    status: 'incomplete',
    incomplete_details: { reason: 'max_output_tokens' },
    output: [{ status: 'incomplete' }],
  });
  t.strictSame(last.response.output_messages, [{ type: 'raw_message_tokens', message: 'abc', tokens: byteIds('abc') }]);
});

t.test('items give the prompt that the same chat messages give', async (t) => {
  const args = '{"city":"Oslo"}';
  const input = [
    {
      role: 'developer',
      content: [
        { type: 'input_text', text: 'a' },
        { type: 'input_text', text: 'b' },
      ],
    },
    user('Hi'),
    { type: 'reasoning', id: 'rs_1', summary: [], content: [{ type: 'reasoning_text', text: 'hm' }] },
    { type: 'message', role: 'assistant', content: [{ type: 'output_text', text: 'One moment', annotations: [] }] },
    { type: 'function_call', call_id: 'c', name: 'weather', arguments: args },
    { type: 'function_call_output', call_id: 'c', output: 'rain' },
  ];
  const messages = [
    { role: 'system', content: 'Be brief' },
    { role: 'system', content: 'a\nb' },
    user('Hi'),
    {
      role: 'assistant',
      reasoning: 'hm',
      content: 'One moment',
      tool_calls: [{ id: 'c', function: { name: 'weather', arguments: args } }],
    },
    { role: 'tool', tool_call_id: 'c', content: 'rain' },
  ];
  const { sglext } = await gateway.ok(RESPONSES, { instructions: 'Be brief', input, tools: RESPONSE_TOOLS, ...ids });
  t.strictSame(
    sglext.prompt_token_ids,
    (await gateway.ok(CHAT, { messages, tools: CHAT_TOOLS, ...ids })).prompt_token_ids,
  );
  t.match(
    await gateway.decode(sglext.prompt_token_ids),
    `<think>hm</think>One moment${hermesCall('weather', '{"city": "Oslo"}')}`,
  );
});

t.test('a stored response can be read, referred to and deleted', async (t) => {
  await say('Pear');
  const created = await gateway.ok(RESPONSES, { input: 'Hi', ...ids });
  t.strictSame(await gateway.ok(`${RESPONSES}/${created.id}`), created);
  const next = await gateway.ok(RESPONSES, { input: [user('Hi'), { id: created.output[0].id }, user('More')], ...ids });
  t.match(await gateway.decode(next.sglext.prompt_token_ids), 'assistant\nPear<|im_end|>');
  t.equal((await responses.delete(created.id)).deleted, true);
  t.equal((await gateway.call(`${RESPONSES}/${created.id}`)).status, 404);
  const orphan = await gateway.call(RESPONSES, { input: 'x', previous_response_id: created.id });
  t.strictSame([orphan.status, orphan.body.error.param], [404, 'previous_response_id']);
  const unstored = await gateway.ok(RESPONSES, { input: 'Hi', store: false });
  t.strictSame([unstored.store, (await gateway.call(`${RESPONSES}/${unstored.id}`)).status], [false, 404]);
});

t.test('instructions are not carried over, and the reply says that the chain broke', async (t) => {
  const first = await gateway.ok(RESPONSES, { instructions: 'Be brief', input: 'Hi' });
  const second = await gateway.ok(RESPONSES, { input: 'More', previous_response_id: first.id, ...ids });
  t.notMatch(await gateway.decode(second.sglext.prompt_token_ids), 'Be brief');
  t.equal(second.session.match, 'unknown');
});

t.test('with Redis', needsRedis, async (t) => {
  const redis = await startRedis();
  const one = await scriptedGateway(t, { ...settings, redis: redis.url });
  const other = await one.another();
  t.teardown(redis.stop);

  await t.test('a chain keeps its sampled IDs through any gateway, even when a link is deleted', async (t) => {
    const sampled = [...byteIds(' the cat'), EOS];
    one.say(sampled);
    const chain = [];
    for (const client of [one, other, one, other]) {
      if (chain.length === 3) await other.ok(`${RESPONSES}/${chain[1].id}`, undefined, { method: 'DELETE' });
      const previous = chain.at(-1);
      const { response } = (
        await client.stream(RESPONSES, { input: 'Go', previous_response_id: previous?.id, ...ids })
      ).at(-1);
      const added = await one.encode('<|im_start|>user\nGo<|im_end|>\n<|im_start|>assistant\n');
      const before = previous ? [...previous.sglext.prompt_token_ids, ...sampled, ...byteIds('\n')] : [];
      t.strictSame(response.sglext.prompt_token_ids, [...before, ...added]);
      chain.push(response);
    }
  });

  await t.test('what a turn stores does not grow with the history', async (t) => {
    const client = new Redis(redis.url);
    t.teardown(() => client.disconnect());
    const storedBytes = async () => {
      const dumps = await Promise.all((await client.keys('*')).map((key) => client.dumpBuffer(key)));
      return dumps.reduce((total, dump) => total + dump.length, 0);
    };
    await client.config('SET', 'rdbcompression', 'no');
    const input = [];
    const sizes = [];
    for (let turn = 0; turn < 8; turn++) {
      const before = await storedBytes();
      input.push(user(`${turn}`.repeat(200)));
      input.push(...(await one.ok(`/sessions/growth${RESPONSES}`, { input, ...ids })).output);
      sizes.push((await storedBytes()) - before);
    }
    t.ok(sizes[7] < 1.1 * sizes[2], `${sizes}`);
  });

  await t.test('while it is down, only what needs it fails', async (t) => {
    const { id } = await one.ok(RESPONSES, { input: 'Hi' });
    await redis.stop();
    const submitted = one.worker.submissions.length;
    const needy = [
      [RESPONSES, { input: 'Hi', store: true, stream: true }],
      [RESPONSES, { input: 'Hi', previous_response_id: id }],
      [`${RESPONSES}/${id}`],
      [`/sessions/s${CHAT}`, { messages: [user('Hi')], stream: true }],
    ];
    for (const [path, body] of needy) t.equal((await one.call(path, body)).status, 503, path);
    t.equal(one.worker.submissions.length, submitted);
    t.hasStrict(await one.ok(RESPONSES, { input: 'Hi' }), { status: 'completed', store: false });
    const resent = [user('Hi'), { role: 'assistant', content: 'a' }, user('Go')];
    t.hasStrict(await one.ok(RESPONSES, { input: resent }), { status: 'completed', store: false });
    t.equal((await one.call(CHAT, { messages: [user('Hi')] })).status, 200);
    await redis.restart();
    t.ok(await until(async () => (await one.ok(RESPONSES, { input: 'Hi', store: true })).store));
  });
});

t.test("a text part's logprobs leave out the reasoning and its markers", async (t) => {
  await say('<think>hm</think>Hi');
  const { output } = await gateway.ok(RESPONSES, { input: 'Hi', include: ['message.output_text.logprobs'] });
  t.equal(output[1].content[0].logprobs.map(({ token }) => token).join(''), 'Hi<|im_end|>');
});

t.test('a forced call counts as made only if its arguments are whole', async (t) => {
  const text = hermesCall('weather', '{"city": "Oslo"}');
  gateway.say([...byteIds(text), EOS]);
  const outcome = async (fields) => {
    const { choices } = await gateway.ok(CHAT, {
      messages: [user('Hi')],
      tools: CHAT_TOOLS,
      tool_choice: 'required',
      ...fields,
    });
    const { status, output } = await gateway.ok(RESPONSES, {
      input: 'Hi',
      tools: RESPONSE_TOOLS,
      tool_choice: 'required',
      ...fields,
    });
    return [choices[0].finish_reason, status, output[0].status];
  };
  t.strictSame(await outcome({}), ['tool_calls', 'completed', 'completed']);
  t.strictSame(await outcome({ stop: 'slo' }), ['stop', 'incomplete', 'incomplete']);
  t.strictSame(await outcome({ max_tokens: text.length }), ['length', 'incomplete', 'completed']);
});

t.test('a failed response still has the IDs that were sampled', async (t) => {
  const sampled = byteIds('<tool_call>{"name');
  let fail;
  gateway.play(({ send }) => {
    send({ tokenIds: sampled });
    fail = () => send({ error: { message: 'broken' } });
  });
  const response = await gateway.send(RESPONSES, {
    input: 'Hi',
    tools: RESPONSE_TOOLS,
    store: false,
    stream: true,
    ...ids,
  });
  fail();
  t.match((await response.text()).split('event: response.failed')[1], `"completion_token_ids":[[${sampled}]]`);
});
