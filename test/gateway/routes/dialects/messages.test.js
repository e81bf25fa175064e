// Anthropic's dialect, through its official SDK.
import Anthropic from '@anthropic-ai/sdk';
import { betaTool } from '@anthropic-ai/sdk/helpers/beta/json-schema';
import t from 'tap';
import { v1 } from '#proto/contract.js';
import { assistant, MESSAGE_TOOLS, MESSAGES, resultsOf } from '../../../support/anthropic.js';
import { CHAT, idsThrough, user } from '../../../support/http-client.js';
import { ABORT, byteIds, EOS, logprobAt, saying, scriptedGateway } from '../../../support/scripted-gateway.js';
import { HERMES_TEMPLATE, hermesCall } from '../../../support/templates.js';

let refusal;
const gateway = await scriptedGateway(t, {
  chatTemplate: `{% if enable_thinking is defined %}{{ enable_thinking }} {{ reasoning_effort }}{% endif %}${HERMES_TEMPLATE}`,
  describe: { maxModelLen: 4096 },
  apiKey: ['key'],
  adminKey: 'admin',
  refuse: () => refusal,
});
const login = { headers: { 'x-api-key': 'key' } };
const trainer = { headers: { 'x-api-key': 'admin' } };
const clientAt = (base, options) =>
  new Anthropic({ baseURL: gateway.url + base, apiKey: 'key', authToken: null, maxRetries: 0, ...options });
const { messages: api } = clientAt('');
const common = { model: 'default', max_tokens: 400, messages: [user('Hi')], return_token_ids: true };
const text = (text) => ({ type: 'text', text });
const say = (output, options) => gateway.say([...byteIds(output), EOS], options);
const OUTPUT = `<think>\né\n</think>\n\nSo:\n${hermesCall('weather', '{\n"city": "Oslo"}')}\nand\n${hermesCall('ping')}`;

/** The stream helper's message, with the `sglext` that it drops. */
async function streamed(messages, body) {
  const stream = messages.stream(body);
  const events = [];
  stream.on('streamEvent', (event) => events.push(structuredClone(event)));
  const { parsed_output, ...message } = await stream.finalMessage();
  return { message: { ...message, sglext: events.at(-2).sglext }, events };
}

t.test('a message has thinking, text, calls, usage and every ID', async (t) => {
  const output = [...byteIds(OUTPUT), EOS];
  gateway.play((call) => {
    call.send({ cachedTokens: 7 });
    return saying(output, { groups: [3] })(call);
  });
  const body = { ...common, tools: MESSAGE_TOOLS, logprobs: true };
  const { message, events } = await streamed(api, body);
  const { promptIds } = gateway.lastSubmission();
  for (const reply of [message, await api.create(body)]) {
    t.match(reply, { id: /^msg_/, type: 'message', role: 'assistant', stop_reason: 'tool_use', stop_sequence: null });
    t.strictSame(
      reply.content.map((block) => [block.type, block.thinking ?? block.text ?? [block.name, block.input]]),
      [
        ['thinking', 'é'],
        ['text', 'So:'],
        ['tool_use', ['weather', { city: 'Oslo' }]],
        ['text', 'and'],
        ['tool_use', ['ping', {}]],
      ],
    );
    t.ok(reply.content[0].signature);
    t.strictSame(reply.usage, {
      input_tokens: promptIds.length - 7,
      cache_creation_input_tokens: 0,
      cache_read_input_tokens: 7,
      output_tokens: output.length,
      output_tokens_details: { thinking_tokens: byteIds('<think>\né\n</think>').length },
    });
    t.strictSame(idsThrough(reply), [...promptIds, ...output]);
    t.strictSame(reply.sglext.completion_logprobs, [output.map((_, position) => logprobAt(position))]);
  }
  const block = ['content_block_start', 'content_block_delta', 'content_block_stop'];
  t.strictSame(
    events.map(({ type }) => type).filter((type, at, all) => type !== all[at - 1]),
    ['message_start', ...Array(5).fill(block).flat(), 'message_delta', 'message_stop'],
  );
  const raw = await gateway.send(MESSAGES, { messages: [user('Hi')], stream: true }, login);
  const frames = await raw.text();
  t.match(frames, /event: message_stop\ndata: \{"type":"message_stop"\}\n\n$/, 'there is no [DONE]');
  t.notMatch(frames, 'sglext');
});

t.test("a call's numbers keep their spelling", async (t) => {
  const input = '{"2": 1.0, "1": 12345678901234567890}';
  say(hermesCall('ping', input));
  const reply = await gateway.call(MESSAGES, { ...common, tools: MESSAGE_TOOLS }, login);
  t.match(reply.text, `"input":${input}`);
  const block = `{"type": "tool_use", "id": "a", "name": "ping", "input": ${input}}`;
  await gateway.ok(MESSAGES, `{"messages": [{"role": "assistant", "content": [${block}]}]}`, login);
  t.match(await gateway.decode(gateway.lastSubmission().promptIds), input);
});

t.test('each way to end has its stop reason', async (t) => {
  for (const [fields, options, content, stop_reason, stop_sequence = null] of [
    [{}, {}, 'ab.cd', 'end_turn'],
    [{ stop_sequences: ['x', '.c'] }, {}, 'ab', 'stop_sequence', '.c'],
    [{ stop_token_ids: byteIds('.') }, {}, 'ab', 'end_turn'],
    [{ max_tokens: 3 }, {}, 'ab.', 'max_tokens'],
    [{ ignore_eos: true }, { finishReason: ABORT }, 'ab.cd', 'pause_turn'],
  ]) {
    say('ab.cd', options);
    const reply = await api.create({ ...common, ...fields });
    t.hasStrict(reply, { content: [text(content)], stop_reason, stop_sequence });
  }
});

t.test('blocks give the prompt that the same chat messages give', async (t) => {
  const cache_control = { type: 'ephemeral' };
  const system = { role: 'system', content: 'Note' };
  const request = {
    model: 'default',
    system: [text('x-anthropic-billing-header: cch=1;'), { ...text('a'), cache_control }, text('b')],
    tools: [{ name: 'ping', description: 'Pings', input_schema: { type: 'object' }, cache_control }],
    messages: [
      user([text('c'), text('d')]),
      user('e'),
      assistant([
        { type: 'thinking', thinking: 'hm', signature: 'x' },
        { type: 'redacted_thinking', data: 'x' },
        text('f'),
        { type: 'tool_use', id: 'one', name: 'ping', input: { a: 1 } },
      ]),
      user([{ type: 'tool_result', tool_use_id: 'one', content: [text('g')], is_error: true }, text('h')]),
      system,
    ],
  };
  const tool_calls = [{ id: 'one', function: { name: 'ping', arguments: '{"a":1}' } }];
  const chat = {
    tools: [{ type: 'function', function: { name: 'ping', description: 'Pings', parameters: { type: 'object' } } }],
    messages: [
      { role: 'system', content: 'a\nb' },
      user('c\nd\ne'),
      { ...assistant('f'), reasoning: 'hm', tool_calls },
      { role: 'tool', tool_call_id: 'one', content: 'g' },
      user('h'),
      system,
    ],
  };
  const { tokens } = await gateway.ok('/tokenize', chat, login);
  t.strictSame((await api.create({ ...common, ...request })).sglext.prompt_token_ids, tokens);
  t.strictSame(await api.countTokens(request), { input_tokens: tokens.length });
});

t.test('thinking, effort and a prefill reach the prompt', async (t) => {
  const opening = '<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n';
  for (const [fields, prompt] of [
    [{ thinking: { type: 'enabled', budget_tokens: 1024 } }, `True high${opening}`],
    [{ thinking: { type: 'adaptive' }, output_config: { effort: 'low' } }, `True low${opening}`],
    [{ thinking: { type: 'between_tools' } }, `False none${opening}`],
    [{ thinking: { type: 'disabled' }, output_config: { effort: 'low' } }, `False none${opening}`],
    [{ messages: [user('Hi'), assistant('It is')] }, `${opening}It is`],
    [{ messages: [user('Hi'), assistant([])] }, opening],
  ]) {
    t.equal(await gateway.decode((await api.create({ ...common, ...fields })).sglext.prompt_token_ids), prompt);
  }
});

t.test("the worker gets chat's settings and grammars", async (t) => {
  const schema = { type: 'object', properties: { a: { type: 'integer' } } };
  const sampling = { temperature: 0.5, top_p: 0.25, top_k: 3, min_p: 0.125, seed: 4, logit_bias: { 9: 1 } };
  const chatTools = MESSAGE_TOOLS.map(({ name, input_schema: parameters }) => ({
    type: 'function',
    function: { name, parameters },
  }));
  const response_format = { type: 'json_schema', json_schema: { schema } };
  const sent = () => {
    const { requestId, sequences, ...submission } = gateway.lastSubmission();
    return submission;
  };
  for (const [ours, chat] of [
    [{ tool_choice: { type: 'any' } }, { tool_choice: 'required' }],
    [
      { tool_choice: { type: 'any', disable_parallel_tool_use: true } },
      { tool_choice: 'required', parallel_tool_calls: false },
    ],
    [{ tool_choice: { type: 'tool', name: 'ping' } }, { tool_choice: { function: { name: 'ping' } } }],
    [{ output_config: { format: { type: 'json_schema', schema } } }, { response_format }],
    [
      { tool_choice: { type: 'none' }, output_format: { type: 'json_schema', schema } },
      { tool_choice: 'none', response_format },
    ],
  ]) {
    await gateway.ok(CHAT, { ...common, ...sampling, tools: chatTools, ...chat }, login);
    const wanted = sent();
    await api.create({ ...common, ...sampling, tools: MESSAGE_TOOLS, ...ours });
    t.strictSame(sent(), wanted);
    t.match(JSON.stringify(wanted), '"source"', 'there is a grammar');
  }
});

t.test('wherever an answer is cut, its stream folds to it, and it is taken back token for token', async (t) => {
  say(OUTPUT, { groups: [5, 1, 40] });
  const anonymous = (message) => JSON.parse(JSON.stringify(message).replace(/[\da-f]{20,}/g, 'ID'));
  for (let max_tokens = 0; max_tokens < byteIds(OUTPUT).length + 5; max_tokens += 5) {
    const { messages } = clientAt(`/sessions/cut-${max_tokens}`);
    const tool_choice = { type: max_tokens % 2 ? 'any' : 'auto' };
    const body = { ...common, tools: MESSAGE_TOOLS, tool_choice, max_tokens, seed: 1 };
    const reply = await messages.create(body);
    t.strictSame(anonymous((await streamed(messages, body)).message), anonymous(reply));
    const history = [user('Hi'), assistant(reply.content)];
    const next = await messages.create({ ...body, messages: [...history, resultsOf(reply)] });
    t.strictSame(next.sglext.prompt_token_ids.slice(0, idsThrough(reply).length), idsThrough(reply));
    t.equal(next.session.match, 'continued');
    await t.resolves(messages.create({ ...body, messages: history }), 'also as the last message');
  }
});

t.test('a paused answer goes on from its IDs, and its pieces are one turn afterwards', async (t) => {
  const { messages } = clientAt('/sessions/paused');
  gateway.say(byteIds('Good mor'), { finishReason: ABORT });
  const begun = await messages.create(common);
  say('ning');
  const history = [user('Hi'), assistant(begun.content)];
  const rest = await messages.create({ ...common, messages: history });
  t.strictSame(rest.sglext.prompt_token_ids, idsThrough(begun));
  for (const earlier of [
    [...history, assistant(rest.content)],
    [user('Hi'), assistant('Good morning')],
  ]) {
    const next = await messages.create({ ...common, messages: [...earlier, user('On')] });
    t.strictSame(next.sglext.prompt_token_ids.slice(0, idsThrough(rest).length), idsThrough(rest));
  }
});

t.test("Claude Code's requests continue every turn", async (t) => {
  const { messages: beta } = clientAt('/sessions/coder').beta;
  const properties = { path: { type: 'string' }, replace_all: { type: 'boolean', default: false } };
  const settings = (turn) => ({
    model: 'default',
    system: [text(`x-anthropic-billing-header: cc_version=2.1; cch=${turn};`), text('You code.')],
    tools: [{ name: 'Edit', input_schema: { type: 'object', properties } }],
    thinking: { type: 'adaptive', display: 'omitted' },
    context_management: { edits: [{ type: 'clear_thinking_20251015', keep: 'all' }] },
    output_config: { effort: 'high' },
  });
  const ask = async (turn, messages) =>
    (await streamed(beta, { ...common, ...settings(turn), metadata: { user_id: 'u' }, messages })).message;
  const history = [user('Hi')];
  let through = [];
  for (const [turn, input] of ['{"path":"a"}', '{"path": "b", "replace_all": false}', '{"path": "c"}'].entries()) {
    say(`<think>the</think>${hermesCall('Edit', input)}`);
    const note = { role: 'system', content: `Reminder ${turn}` };
    const messages = [
      ...history,
      { ...note, content: [{ ...text(note.content), cache_control: { type: 'ephemeral' } }] },
    ];
    const counted = await beta.countTokens({ ...settings(-turn), messages });
    const reply = await ask(turn, messages);
    t.equal(reply.session.match, turn === 0 ? 'new' : 'continued');
    t.strictSame(reply.sglext.prompt_token_ids.slice(0, through.length), through);
    t.match(await gateway.decode(reply.sglext.prompt_token_ids.slice(through.length)), `system\n${note.content}`);
    t.equal(counted.input_tokens, reply.sglext.prompt_token_ids.length, "the count is that of the session's prompt");
    through = idsThrough(reply);
    const [thinking, call] = reply.content;
    const resent = [
      { ...thinking, signature: 'other' },
      { ...call, input: { replace_all: false, ...call.input } },
    ];
    history.push(note, assistant(resent), resultsOf(reply));
  }
  const { trajectories } = await gateway.ok('/sessions/coder/trajectories', undefined, trainer);
  t.strictSame(
    trajectories.map(({ token_ids }) => token_ids),
    [through],
  );
  history.at(-2).content[1].input.replace_all = true;
  t.equal((await ask(3, history)).session.match, 'partial', 'another value than the default is an edit');
});

t.test("the SDK's tool runner plays an episode on its sampled IDs", async (t) => {
  for (const stream of [false, true]) {
    const outputs = [OUTPUT, 'It rains.'].map((output) => [...byteIds(output), EOS]);
    const queue = [...outputs];
    gateway.play((call) => saying(queue.shift(), { groups: [9] })(call));
    const inputs = [];
    const run = (input) => `result ${inputs.push(input)}`;
    const tools = MESSAGE_TOOLS.map(({ name, input_schema }) =>
      betaTool({ name, description: '', inputSchema: input_schema, run }),
    );
    const last = await clientAt(`/sessions/run-${stream}`).beta.messages.toolRunner({ ...common, tools, stream });
    t.match(last.content, [text('It rains.')]);
    t.strictSame(inputs, [{ city: 'Oslo' }, {}]);
    const { trajectories } = await gateway.ok(`/sessions/run-${stream}/trajectories`, undefined, trainer);
    t.strictSame(
      trajectories.map(({ token_ids, loss_mask }) => token_ids.filter((_, position) => loss_mask[position])),
      [outputs.flat()],
    );
  }
});

const errorOf = (promise) =>
  promise.then(
    () => ({}),
    (error) => error,
  );

t.test('what is unsupported or wrong is refused by name', async (t) => {
  const document = { type: 'document', source: {} };
  const before = gateway.worker.submissions.length;
  for (const [fields, message] of [
    [{ messages: [user([document])] }, 'messages[0].content[0].type: document blocks are not supported'],
    [
      { messages: [user([{ type: 'tool_result', tool_use_id: 'a', content: [document] }])] },
      'content[0].content[0].type: document',
    ],
    [{ messages: [user([{ type: 'tool_use', id: 'a', name: 'b', input: {} }])] }, 'tool_use blocks are not supported'],
    [{ messages: [user([null])] }, 'messages[0].content[0]: '],
    [{ messages: [{ role: 'tool', content: 'a' }] }, 'messages[0].role: '],
    [{ messages: [{ role: 'system', content: 'a', clear_at: 'next_user_message' }] }, 'messages[0].clear_at: '],
    [{ messages: [assistant('')] }, 'messages: has no content'],
    [{ tools: [{ type: 'web_search_20250305', name: 'web_search' }] }, 'tools[0].type: web_search_20250305 is not'],
    [{ tools: [{ ...MESSAGE_TOOLS[0], defer_loading: true }] }, 'tools[0].defer_loading: is not supported'],
    [{ tool_choice: { type: 'tool', name: 'other' } }, 'tool_choice: names "other"'],
    [{ context_management: { edits: [{ type: 'clear_tool_uses_20250919' }] } }, 'context_management.edits[0].type: '],
    [{ mcp_servers: [{ name: 'a' }] }, 'mcp_servers: '],
    [{ stop: 'a', stop_sequences: ['b'] }, 'stop_sequences: '],
    [{ max_tokens: 4096 }, /prompt is too long.*context length/],
  ]) {
    const { status, error } = await errorOf(api.create({ ...common, ...fields, stream: true }));
    t.match(
      { status, error },
      { status: 400, error: { type: 'error', error: { type: 'invalid_request_error', message } } },
    );
  }
  t.equal(gateway.worker.submissions.length, before);
});

t.test("every error has Anthropic's shape", async (t) => {
  const check = async (promise, status, type) => {
    const { error, ...failure } = await errorOf(promise);
    t.strictSame([failure.status, error.type, error.error.type], [status, 'error', type]);
    t.equal(error.request_id, failure.headers.get('x-request-id'));
    return error;
  };
  const stranger = clientAt('/sessions/s', { apiKey: 'wrong' }).messages;
  await check(stranger.create(common), 401, 'authentication_error');
  await check(stranger.countTokens(common), 401, 'authentication_error');
  await check(api.create({ ...common, model: 'other' }), 404, 'not_found_error');
  t.match(await gateway.call(MESSAGES, '{', login), { status: 400, body: { type: 'error' } });
  refusal = { code: v1.ErrorCode.ERROR_CODE_OVERLOADED, message: 'Full' };
  await check(api.create({ ...common, stream: true }), 429, 'rate_limit_error');
  refusal = undefined;

  let fail;
  gateway.play(({ send }) => {
    send({ tokenIds: byteIds('ab') });
    fail = () => send({ error: { code: v1.ErrorCode.ERROR_CODE_INTERNAL, message: 'NaN' } });
  });
  const stream = api.stream(common).once('text', () => fail());
  const { sglext } = await check(stream.finalMessage(), undefined, 'api_error');
  t.strictSame(sglext.completion_token_ids, [byteIds('ab')], 'a stream that fails gives the IDs so far');
});

t.test('the key may come in either header, and x-api-key grants no more', async (t) => {
  say('a');
  t.match((await clientAt('', { apiKey: null, authToken: 'key' }).messages.create(common))._request_id, /^\w+$/);
  for (const [bearer, key, status] of [
    ['wrong', 'key', 200],
    ['key', 'wrong', 200],
    ['wrong', '', 401],
  ]) {
    const headers = { authorization: `Bearer ${bearer}`, 'x-api-key': key };
    t.equal((await gateway.call(MESSAGES, common, { headers })).status, status);
  }
  t.equal((await gateway.call('/flush_cache', {}, login)).status, 403);
});
