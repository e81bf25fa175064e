import { EventEmitter, on, once } from 'node:events';
import { request } from 'node:http';
import OpenAI from 'openai';
import { ResponsesWS } from 'openai/resources/responses/ws';
import t from 'tap';
import { UnkeptResponses } from '#gateway/routes/dialects/responses/unkept-responses.js';
import { idsThrough, RESPONSES, user } from '../../../support/http-client.js';
import { until } from '../../../support/processes.js';
import { byteIds, EOS, logprobAt, saying, scriptedGateway } from '../../../support/scripted-gateway.js';
import { HERMES_TEMPLATE, hermesCall, RESPONSE_TOOLS } from '../../../support/templates.js';

const gateway = await scriptedGateway(t, { chatTemplate: HERMES_TEMPLATE, describe: { maxModelLen: 4096 } });
const sample = (text) => [...byteIds(text), EOS];
const next = (role, text) => gateway.encode(`\n<|im_start|>${role}\n${text}<|im_end|>\n<|im_start|>assistant\n`);
const sdk = (base, apiKey = 'none') => new OpenAI({ baseURL: `${base}/v1`, apiKey, maxRetries: 0 });
const metrics = async (of) => (await of.send('/metrics')).text();
const isLast = ({ type }) => /^(error|response\.(completed|incomplete))$/.test(type);

/** The official SDK's socket. `raw` is the WebSocket below it. */
async function connect(t, base, apiKey, options) {
  const socket = new ResponsesWS(sdk(base, apiKey), options);
  const raw = socket.socket.platformSocket;
  socket.on('error', () => {});
  const relay = new EventEmitter();
  socket.on('event', (event) => relay.emit('event', event));
  const incoming = on(relay, 'event');
  const closed = new Promise((resolve) => raw.on('close', resolve));
  await once(raw, 'open');
  t.teardown(() => raw.terminate());
  const send = (fields) => socket.send({ type: 'response.create', return_token_ids: true, ...fields });
  async function read() {
    const events = [];
    while (!events.some(isLast)) events.push((await incoming.next()).value[0]);
    return events;
  }
  const last = async () => (await read()).at(-1);
  const ask = (fields) => last(send(fields));
  return { raw, closed, send, read, last, ask, create: async (fields) => (await ask(fields)).response };
}

function hold(of) {
  const calls = [];
  of.play((call) => calls.push(call));
  return calls;
}

t.test('a socket has the events of a stream', async (t) => {
  const socket = await connect(t, gateway.url);
  gateway.say(sample(`<think>hm</think>Look\n${hermesCall('ping')}`));
  const body = { input: 'Hi', tools: RESPONSE_TOOLS, seed: 1, top_logprobs: 2, return_token_ids: true };
  const plain = (events) => JSON.stringify(events).replace(/_[\da-f]{20,}|_at":\d+/g, '');
  socket.send(body);
  t.equal(plain(await socket.read()), plain(await gateway.stream(RESPONSES, body)));
  socket.send({ input: 'Hi', typo: 1 });
  t.strictSame((await socket.read())[0].ignored_fields, ['typo']);
});

t.test("Codex's episode: a warm-up, then only what is new, with nothing stored", async (t) => {
  const socket = await connect(t, `${gateway.url}/sessions/codex`);
  const submitted = gateway.worker.submissions.length;
  const tools = { type: 'additional_tools', role: 'developer', tools: RESPONSE_TOOLS };
  const common = { store: false, stream: true, instructions: 'Be brief.' };
  const warm = await socket.create({ ...common, input: [tools], generate: false });
  t.hasStrict(warm, { status: 'completed', usage: { total_tokens: 0 } });
  t.equal(gateway.worker.submissions.length, submitted);

  gateway.say(sample(hermesCall('ping')));
  const first = await socket.create({ ...common, previous_response_id: warm.id, input: [user('Hi')] });
  const declared = await gateway.ok(RESPONSES, {
    ...common,
    stream: false,
    input: 'Hi',
    tools: RESPONSE_TOOLS,
    return_token_ids: true,
  });
  t.strictSame(first.sglext.prompt_token_ids, declared.sglext.prompt_token_ids);
  socket.raw.send(JSON.stringify({ type: 'response.processed', response_id: first.id }));
  const result = { type: 'function_call_output', call_id: first.output[0].call_id, output: 'ok' };
  const second = await socket.create({ ...common, previous_response_id: first.id, input: [result] });
  t.strictSame(second.sglext.prompt_token_ids, [...idsThrough(first), ...(await next('tool', 'ok'))]);
  const { trajectories } = await gateway.ok('/sessions/codex/trajectories');
  t.strictSame(
    trajectories.map(({ token_ids }) => token_ids),
    [idsThrough(second)],
  );

  const gone = { type: 'error', status: 400, error: { code: 'previous_response_not_found' } };
  const other = await connect(t, `${gateway.url}/sessions/codex`);
  t.hasStrict(await other.ask({ previous_response_id: second.id, input: 'x' }), gone, "another socket's");
  t.hasStrict(await socket.ask({ previous_response_id: second.id, input: 'x', model: 'absent' }), { status: 404 });
  t.hasStrict(await socket.ask({ previous_response_id: second.id, input: 'x' }), gone, 'after a failure');
  t.equal((await gateway.ok('/sessions/codex')).errors.length, 3, 'refusals are part of the episode');
});

t.test('a stored response goes on by either transport', async (t) => {
  const socket = await connect(t, gateway.url, 'none', { headers: { 'x-request-id': 'a', 'idempotency-key': 'k' } });
  gateway.say(sample(' the cat'));
  const first = await socket.create({ input: 'Hi' });
  const second = await gateway.ok(RESPONSES, { input: 'A', previous_response_id: first.id, return_token_ids: true });
  const third = await socket.create({ input: 'B', previous_response_id: second.id });
  t.strictSame(third.sglext.prompt_token_ids, [...idsThrough(second), ...(await next('user', 'B'))]);
  t.not(third.id, first.id);
});

t.test('a bad message gets an error, and the socket goes on', async (t) => {
  const socket = await connect(t, gateway.url);
  for (const [message, param] of [
    ['{', null],
    ['[]', null],
    ['{"type": "response.steer"}', 'type'],
    ['{"type": "response.create", "stream_id": 1}', 'stream_id'],
    ['{"type": "response.create", "input": "x", "temperature": -1}', 'temperature'],
    ['{"type": "response.create", "input": "x", "background": true}', 'background'],
  ]) {
    socket.raw.send(message);
    t.hasStrict(await socket.last(), { type: 'error', status: 400, error: { code: 'invalid_request_error', param } });
  }
  gateway.say(sample('a'));
  t.equal((await socket.create({ input: 'Hi', metadata: { large: 'x'.repeat(3 << 20) } })).status, 'completed');
  t.match(await metrics(gateway), /refusals_total\{route="\/v1\/responses",status="400"\} 6$/m);
  t.match(await metrics(gateway), /^tokenwire_gateway_websockets 1$/m);
  t.equal((await gateway.call(RESPONSES, { input: 'x', generate: false })).body.error.param, 'generate');
});

t.test("under a pinned model, a warm-up and a compaction may have the agent's own name for it", async (t) => {
  const [{ id: model }] = (await gateway.ok('/v1/models')).data;
  await gateway.ok('/sessions/pinned', { model }, { method: 'PATCH' });
  const socket = await connect(t, `${gateway.url}/sessions/pinned`);
  const request = { model: 'gpt-5', input: 'Hi' };
  t.hasStrict(await socket.create({ ...request, generate: false }), { status: 'completed', model });
  gateway.say(sample('a'));
  t.hasStrict(await gateway.ok(`/sessions/pinned${RESPONSES}/compact`, request), { status: 'completed', model });
});

t.test('an image that is fetched after a warm-up does not grow what is remembered', async (t) => {
  const memory = new UnkeptResponses(1000).open();
  const named = () => ({ messages: [{ role: 'user', content: 'Hi', parts: ['Hi', { url: 'http://127.0.0.1/a' }] }] });
  memory.set('warm', 'first', named());
  const fetched = memory.get('first');
  fetched.messages[0].parts[1].url = `data:image/png;base64,${'A'.repeat(1000)}`;
  memory.set('next', 'second', fetched);
  t.strictSame(memory.get('first').messages, named().messages);
  t.equal(memory.get('second'), undefined, 'and counts in the history that has it');
});

t.test('a lane is answered in turn, lanes at once, and a hang-up cancels all', async (t) => {
  const socket = await connect(t, `${gateway.url}/sessions/lanes`);
  const calls = hold(gateway);
  for (const [seed, stream_id] of ['a', 'a', 'b', 'a'].entries())
    socket.send({ input: 'x'.repeat(seed + 1), stream_id });
  await until(() => calls.length === 2);
  await saying(sample('1'))(calls[0]);
  t.hasStrict(await socket.last(), { type: 'response.completed', stream_id: 'a' });
  await until(() => calls.length === 3);
  const [shortest, ...others] = calls.map(({ submission }) => submission.promptIds.length);
  t.strictSame(others, [shortest + 2, shortest + 1]);
  socket.raw.terminate();
  await until(() => calls[1].signal.aborted && calls[2].signal.aborted);
  await until(async () => (await gateway.ok('/sessions/lanes')).running === 0);
  t.strictSame(
    (await gateway.ok('/sessions/lanes')).errors.map(({ code }) => code),
    ['cancelled', 'cancelled'],
  );
  t.equal(calls.length, 3);
});

t.test('an offer of h2c leaves a request as it is', async (t) => {
  gateway.say(sample('a'));
  const headers = { connection: 'Upgrade, HTTP2-Settings', upgrade: 'h2c', 'http2-settings': '' };
  const [reply] = await once(
    request(gateway.url + RESPONSES, { method: 'POST', headers }).end('{"input": "Hi"}'),
    'response',
  );
  t.equal(JSON.parse(Buffer.concat(await reply.toArray())).status, 'completed');
  t.match((await gateway.call(RESPONSES)).body.error.message, 'Upgrade');
});

t.test('a compaction is a turn, and its episode goes on as a new trajectory on any gateway', async (t) => {
  const client = sdk(`${gateway.url}/sessions/long`);
  const common = { model: 'default', instructions: 'Be brief.', return_token_ids: true };
  gateway.say(sample(' the cat'));
  const first = await client.responses.create({ ...common, input: 'Task' });
  const summary = sample('<think>hm</think>Fed ü.');
  gateway.say(summary);
  const compacted = await client.responses.compact({ ...common, previous_response_id: first.id });
  t.match(compacted, {
    object: 'response.compaction',
    output: [{ type: 'message', role: 'user', content: [{ text: 'Task' }] }, { type: 'compaction' }],
    usage: { output_tokens: summary.length },
    session: { match: 'continued' },
  });

  gateway.say(sample('ok'));
  const input = [...compacted.output, user('More')];
  const after = await client.responses.create({ ...common, input });
  const prompt = await gateway.decode(after.sglext.prompt_token_ids);
  t.match(prompt, /user\nTask\n\n[^<]*Fed ü\.\n\nMore<\|im_end\|>/);
  t.notMatch(prompt, /the cat|hm/);
  const elsewhere = await sdk((await gateway.another()).url).responses.create({ ...common, input });
  t.strictSame(elsewhere.sglext.prompt_token_ids, after.sglext.prompt_token_ids);
  const last = await client.responses.create({ ...common, input: [...input, ...after.output, user('On')] });

  const { trajectories } = await gateway.ok('/sessions/long/trajectories');
  t.strictSame(
    trajectories.map(({ token_ids }) => token_ids),
    [idsThrough(compacted), idsThrough(last)],
  );
  const tail = (name) => trajectories[0][name].slice(-summary.length);
  t.strictSame([tail('loss_mask'), tail('logprobs')], [summary.map(() => 1), summary.map((_, at) => logprobAt(at))]);
  t.equal((await gateway.ok('/sessions/long')).turns[1].route, 'compaction');

  const foreign = { input: [{ type: 'compaction', encrypted_content: 'gAAAAAB' }] };
  t.match((await gateway.call(RESPONSES, foreign)).body.error.message, 'another server');
  t.equal((await gateway.call(`${RESPONSES}/compact`, {})).status, 400);
});

t.test('a compaction keeps the task and the latest words, and says if it was cut short', async (t) => {
  const said = ['Task', 'a'.repeat(1500), 'b'.repeat(1500), ' the'.repeat(400)];
  const input = said.flatMap((text) => [user(text), { role: 'assistant', content: 'ok' }]);
  gateway.say(sample('abcdef'));
  const { output, status } = await gateway.ok(`${RESPONSES}/compact`, { input, max_output_tokens: 2 });
  t.strictSame(
    [status, output.slice(0, -1).map(({ content }) => content[0].text)],
    ['incomplete', said.toSpliced(1, 1)],
  );
});

t.test('a trigger gives one compaction, which a later request inherits', async (t) => {
  const socket = await connect(t, gateway.url);
  for (const store of [true, false]) {
    gateway.say(sample('Fed.'));
    const history = [user('Task'), { role: 'assistant', content: 'the cat' }];
    socket.send({
      input: [...history, { type: 'compaction_trigger' }],
      tools: RESPONSE_TOOLS,
      tool_choice: 'required',
      store,
    });
    const events = await socket.read();
    const done = events.filter(({ type }) => type === 'response.output_item.done');
    t.strictSame(
      done.map(({ item, token_ids }) => [item.type, token_ids]),
      [['compaction', sample('Fed.')]],
    );
    const byId = await socket.create({ previous_response_id: events.at(-1).response.id, input: 'On' });
    const byItem = await socket.create({ input: [user('Task'), done[0].item, user('On')] });
    t.strictSame(byId.sglext.prompt_token_ids, byItem.sglext.prompt_token_ids);
  }
});

t.test('tools that are added later can be called, and the episode stays whole', async (t) => {
  const path = `/sessions/added${RESPONSES}`;
  const common = { tools: RESPONSE_TOOLS, return_token_ids: true };
  gateway.say(sample('a'));
  const first = await gateway.ok(path, { ...common, input: 'Hi' });
  const added = { type: 'additional_tools', role: 'developer', tools: [{ type: 'custom', name: 'shell' }] };
  const second = await gateway.ok(path, { ...common, previous_response_id: first.id, input: [added, user('Go')] });
  gateway.say(sample(hermesCall('shell', '{"input": "ls"}')));
  const third = await gateway.ok(path, { ...common, previous_response_id: second.id, input: 'Now' });
  t.match(await gateway.decode(second.sglext.prompt_token_ids.slice(idsThrough(first).length)), /"shell".*\n\nGo/);
  t.match(third, { output: [{ type: 'custom_tool_call', input: 'ls' }] });
  t.equal((await gateway.ok('/sessions/added/trajectories')).trajectories.length, 1);
});

t.test('the guards of HTTP', async (t) => {
  const limits = { uploadTimeout: 0.4, readTimeout: 1, bodyBudgetMib: 1, describe: { maxModelLen: 200_000 } };
  const guarded = await scriptedGateway(t, { ...limits, apiKey: ['api'], adminKey: 'admin' });
  const admin = { headers: { authorization: 'Bearer admin' } };

  await t.test('keys and origins', async (t) => {
    const { key } = await guarded.ok('/sessions/mine', {}, { ...admin, method: 'PATCH' });
    await t.rejects(connect(t, guarded.url, 'wrong'), /401/);
    await t.rejects(connect(t, `${guarded.url}/sessions/other`, key), /403/);
    await t.rejects(
      connect(t, gateway.url, 'x', { origin: 'http://page.test', headers: { Authorization: '' } }),
      /403/,
    );
    const own = await connect(t, `${guarded.url}/sessions/mine`, key, { origin: guarded.url });
    t.equal((await own.create({ input: 'Hi' })).session.match, 'new');
    await guarded.ok('/sessions/mine', { closed: true }, { ...admin, method: 'PATCH' });
    t.hasStrict(await own.ask({ input: 'Hi' }), { status: 409, error: { code: 'session_closed' } });
  });

  await t.test('a message that is too large, or stops coming', async (t) => {
    const [large, stalled, idle] = await Promise.all([0, 1, 2].map(() => connect(t, guarded.url, 'api')));
    // The header of a frame of 64 MiB and one byte.
    large.raw._socket.write(Buffer.from([0x81, 0xff, 0, 0, 0, 0, 4, 0, 0, 1, 0, 0, 0, 0]));
    stalled.raw.send('{"type":', { fin: false });
    t.equal(await large.closed, 1009);
    t.hasStrict([await stalled.last(), await stalled.closed], [{ status: 408 }, 1008]);
    t.equal((await idle.create({ input: 'Hi' })).status, 'completed', 'silence between messages is no stall');
  });

  await t.test('messages share the budget for bodies', async (t) => {
    const calls = hold(guarded);
    const body = { input: 'Hi', user: 'x'.repeat(700_000) };
    const [holder, refused] = await Promise.all([0, 1].map(() => connect(t, guarded.url, 'api')));
    holder.send(body);
    await until(() => calls.length === 1);
    const [reply, event] = await Promise.all([guarded.call(RESPONSES, body, admin), refused.ask(body)]);
    t.hasStrict([reply.status, event], [429, { status: 429, error: { code: 'body_budget_full' } }]);
    holder.raw.terminate();
    guarded.say(sample('a'));
    t.equal((await guarded.call(RESPONSES, body, admin)).status, 200, 'the room comes back');
  });

  await t.test('a client that does not read is cut off, and its sequence cancelled', async (t) => {
    const calls = hold(guarded);
    const socket = await connect(t, guarded.url, 'api');
    socket.raw.pause();
    socket.send({ input: 'x', max_output_tokens: 150_000 });
    await until(() => calls.length === 1);
    calls[0].send({ tokenIds: byteIds('a'.repeat(60_000)), logprobs: Array(60_000).fill(-1) });
    await until(() => calls[0].signal.aborted);
    t.pass();
  });

  await t.test('a drain closes idle sockets, and lets a response finish', async (t) => {
    const calls = hold(guarded);
    const [idle, quick, slow] = await Promise.all([0, 1, 2].map(() => connect(t, guarded.url, 'api')));
    quick.send({ input: 'Hi' });
    await until(() => calls.length === 1);
    slow.send({ input: 'Hi' });
    await until(() => calls.length === 2);
    const closing = guarded.close({ delay: 0, timeout: 2 });
    t.equal(await idle.closed, 1012);
    await saying(sample('a'))(calls[0]);
    t.hasStrict([await quick.last(), await quick.closed], [{ type: 'response.completed' }, 1012]);
    t.hasStrict(await slow.last(), { type: 'error', status: 503, response: { status: 'failed' } });
    await closing;
  });
});
