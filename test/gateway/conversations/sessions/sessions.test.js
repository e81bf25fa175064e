import { setTimeout as sleep } from 'node:timers/promises';
import t from 'tap';
import { MemoryStore } from '#gateway/resources/store/memory-store.js';
import { CHAT, foldChunks, RESPONSES, user } from '../../../support/http-client.js';
import { until } from '../../../support/processes.js';
import { byteIds, EOS, logprobAt, saying, scriptedGateway } from '../../../support/scripted-gateway.js';
import { CHAT_TOOLS, HERMES_TEMPLATE, hermesCall, RESPONSE_TOOLS } from '../../../support/templates.js';

const gateway = await scriptedGateway(t, { chatTemplate: HERMES_TEMPLATE, describe: { maxModelLen: 4096 } });
const { encode } = gateway;
const assistant = (content) => ({ role: 'assistant', content });
const next = (role, text) => encode(`\n<|im_start|>${role}\n${text}<|im_end|>\n<|im_start|>assistant\n`);
/** Spelled in single bytes, which is not how the tokenizer would spell the text. */
const sample = (text) => [...byteIds(text), EOS];

let count = 0;
function session(id = `s${count++}`) {
  const base = `/sessions/${encodeURIComponent(id)}`;
  const turn = async (messages, output, fields, options) => {
    gateway.say(output);
    const reply = await gateway.ok(base + CHAT, { messages, return_token_ids: true, ...fields }, options);
    const [{ message, token_ids }] = reply.choices;
    return { ...reply, message, through: [...reply.prompt_token_ids, ...token_ids] };
  };
  return { base, turn, turns: async () => (await gateway.ok(base)).turns };
}

t.test('a turn starts with the exact IDs of the one before, through reasoning and tools', async (t) => {
  const { turn } = session('ünï/{cödé}: *');
  const tools = { tools: CHAT_TOOLS };
  const first = await turn(
    [user('Hi')],
    sample(`<think>the cat</think>${hermesCall('weather', '{"b":1,  "a":2}')}`),
    tools,
  );
  t.hasStrict(first.session, { parent: null, match: 'new', ambiguous: false });

  // The client drops the reasoning, renames the call, respells its arguments and adds fields of its own.
  const call = { id: 'other', type: 'function', function: { name: 'weather', arguments: '{"a": 2.0, "b": 1}' } };
  const history = [
    user([{ type: 'text', text: 'Hi' }]),
    { ...assistant(''), refusal: null, tool_calls: [call] },
    { role: 'tool', content: 'rain' },
  ];
  const second = await turn(history, sample(' the day'), tools);
  t.strictSame(second.prompt_token_ids, [...first.through, ...(await next('tool', 'rain'))]);
  t.hasStrict(second.session, { parent: first.session.turns[0], match: 'continued' });
  t.equal(second.choices[0].logprobs, null, 'recorded logprobs are not sent unasked');

  const third = await turn([...history, second.message, user('More')], sample('x'), tools);
  t.strictSame(third.prompt_token_ids, [...second.through, ...(await next('user', 'More'))]);
});

t.test('the export has a trajectory for each leaf, and trains on each token once', async (t) => {
  const { base, turn } = session();
  const root = await turn([user('Hi')], byteIds('abc'), { max_tokens: 2, seed: 7 });
  const left = await turn([user('Hi'), root.message, user('L')], sample('l'));
  const right = await turn([user('Hi'), root.message, user('R')], sample('r'));
  t.strictSame(
    left.prompt_token_ids,
    [...root.through, EOS, ...(await next('user', 'L'))],
    'a truncated turn is closed',
  );

  const { trajectories } = await gateway.ok(`${base}/trajectories`);
  t.strictSame(
    trajectories.map((entry) => entry.token_ids),
    [left.through, right.through],
  );
  const [start, last] = [root.prompt_token_ids.length, left.prompt_token_ids.length];
  const spread = (first, second) => [...Array(start).fill(0), ...first, ...Array(last - start - 2).fill(0), ...second];
  t.strictSame(
    trajectories.map((entry) => entry.loss_mask),
    [spread([1, 1], [1, 1]), spread([0, 0], [1, 1])],
  );
  t.strictSame(trajectories[1].logprobs, spread([0, 1].map(logprobAt), [0, 1].map(logprobAt)));
  t.strictSame(
    trajectories[0].weight_versions,
    [start, last].map((at) => ({ version: 'default', start: at, end: at + 2 })),
  );
  t.hasStrict(trajectories[0].turns[0], {
    id: root.session.turns[0],
    start,
    end: start + 2,
    finish_reason: 'length',
    sampling: { seed: 7 },
  });
  t.strictSame((await gateway.ok(`${base}/trajectories`)).trajectories, trajectories, 'reading changes nothing');

  await gateway.ok(base, undefined, { method: 'DELETE' });
  t.equal((await gateway.call(base)).status, 404);
});

t.test('edited or unknown history is reported', async (t) => {
  const { turn } = session();
  const first = await turn([user('Hi')], sample('<think>hm</think>a'));
  const match = async (messages, fields) => (await turn(messages, sample('z'), fields)).session.match;
  t.equal(await match([user('Hi!'), first.message, user('b')]), 'unknown');
  t.equal(await match([user('Hi'), assistant('A'), user('b')]), 'unknown');
  t.equal(await match([user('Hi'), { ...first.message, reasoning_content: 'edited' }, user('b')]), 'unknown');
  t.equal(await match([user('Hi'), first.message, user('b')], { tools: CHAT_TOOLS }), 'unknown');
  t.equal(await match([user('Hi'), first.message, user('b')], { chat_template_kwargs: { a: 1 } }), 'unknown');
  t.equal(await match([user('Hi'), first.message, user('b'), assistant('edited'), user('c')]), 'partial');
});

t.test('samples that share their text are told apart where they can be', async (t) => {
  const { turn, turns } = session();
  const spellings = [sample(' the cat'), [...(await encode(' the cat')), EOS]];
  const twins = await turn([user('Hi')], (choice) => spellings[choice], { n: 2 });
  const after = await turn([user('Hi'), twins.message, user('b')], sample('z'));
  t.hasStrict(after.session, { parent: twins.session.turns[1], ambiguous: true }, 'the newest, flagged');
  t.equal((await turns()).at(-1).ambiguous, true);

  const equal = await turn([user('Same')], sample('a'), { n: 2 });
  t.equal((await turn([user('Same'), equal.message, user('b')], sample('z'))).session.ambiguous, false);

  const thoughts = await turn([user('Think')], (choice) => sample(`<think>${choice}</think>a`), { n: 2 });
  const reasoned = await turn([user('Think'), thoughts.message, user('b')], sample('z'));
  t.hasStrict(reasoned.session, { parent: thoughts.session.turns[0], ambiguous: false }, 'by reasoning');

  const tools = { tools: CHAT_TOOLS };
  const calls = await turn([user('Call')], (choice) => sample(hermesCall('ping', choice ? '{ }' : '{}')), {
    n: 2,
    ...tools,
  });
  const branch = (choice) => [user('Call'), calls.choices[choice].message, { role: 'tool', content: 'ok' }];
  const older = await turn(branch(0), sample('done'), tools);
  await turn(branch(1), sample('done'), tools);
  const deeper = await turn([...branch(0), older.message, user('b')], sample('z'), tools);
  t.hasStrict(deeper.session, { parent: older.session.turns[0], ambiguous: false }, "by an ancestor's call ID");
});

t.test('an Idempotency-Key gets the stored turn again, and a sibling that is being retried does not', async (t) => {
  const { base, turn, turns } = session();
  const first = await turn([user('Hi')], sample('a'));
  const messages = [user('Hi'), first.message, user('Go')];
  const fields = { tools: [], logprobs: true, top_logprobs: 2, prompt_logprobs: 1 };
  const keyed = { headers: { 'idempotency-key': 'k' } };
  const retried = { headers: { 'x-stainless-retry-count': '1' } };
  const original = await turn(messages, sample('b'), fields, keyed);
  const again = await turn(messages, sample('other'), fields, keyed);
  for (const part of ['choices', 'sglext', 'session', 'prompt_logprobs']) t.strictSame(again[part], original[part]);
  t.equal((await turns()).length, 2);
  t.equal((await turn(messages, sample('c'), fields, retried)).message.content, 'c', 'that reply was delivered');
  t.equal((await turn(messages, sample('d'), fields)).message.content, 'd', 'the same body alone is a new sample');
  t.equal((await gateway.call(base + CHAT, { messages }, keyed)).body.error.param, 'Idempotency-Key');
});

t.test("a reply that never reached its client goes to one of the SDK's retries", async (t) => {
  const { base, turns } = session();
  const body = { messages: [user('Hi')] };
  const [hangUp, { append }] = [new AbortController(), MemoryStore.prototype];
  let noted;
  // The client hangs up while its turn is being stored.
  const calls = t.capture(MemoryStore.prototype, 'append', async function (key, items, conditions) {
    if (items.has('exchanges') && !hangUp.signal.aborted) await sleep(200, hangUp.abort());
    noted ||= [...items.keys()][0].startsWith('undelivered');
    return append.call(this, key, items, conditions);
  });
  gateway.say(sample('lost'));
  await t.rejects(gateway.send(base + CHAT, body, { signal: hangUp.signal }));
  await until(() => noted);
  calls.restore();
  gateway.say(sample('new'));
  const retry = async () =>
    (await gateway.ok(base + CHAT, body, { headers: { 'x-stainless-retry-count': '1' } })).choices[0].message.content;
  t.same((await Promise.all([retry(), retry()])).sort(), ['lost', 'new']);
  t.equal((await turns()).length, 2);
});

t.test('forced tokens carry no loss', async (t) => {
  const { base, turn } = session();
  const { prompt_token_ids } = await turn([user('Hi')], sample('abc'), { forced_token_ids: byteIds('ab') });
  const [{ loss_mask }] = (await gateway.ok(`${base}/trajectories`)).trajectories;
  t.same(loss_mask, [...prompt_token_ids.map(() => 0), 0, 0, 1, 1]);
});

t.test('of two running requests with one key, one is stored and only that one finishes', async (t) => {
  const { base, turns } = session();
  const waiting = [];
  gateway.play((call) => waiting.push(call));
  const send = () => gateway.stream(base + CHAT, { messages: [user('Hi')] }, { headers: { 'idempotency-key': 'k' } });
  const streams = [send(), send()];
  await until(() => waiting.length === 2);
  await Promise.all(waiting.map(saying(sample('a'))));
  const [loser, winner] = (await Promise.all(streams)).sort((a) => (a.at(-1).error ? -1 : 1));
  t.equal(foldChunks(winner)[0].finish_reason, 'stop');
  t.strictSame([foldChunks(loser.slice(0, -1))[0].finish_reason, loser.at(-1).error.type], [null, 'conflict_error']);
  t.equal((await turns()).length, 1);
});

t.test('a turn of a deleted session stays out of the next one with its ID', async (t) => {
  const { base } = session();
  const waiting = [];
  gateway.play((call) => waiting.push(call));
  const send = (temperature) => gateway.call(base + CHAT, { messages: [user('Hi')], temperature });
  const old = send(0.5);
  await until(() => waiting.length === 1);
  await gateway.ok(base, undefined, { method: 'DELETE' });
  const fresh = send(1);
  await until(() => waiting.length === 2);
  await Promise.all(waiting.map(saying(sample('a'))));
  t.same([(await old).status, (await fresh).status], [409, 200]);
  const { turns, errors, running } = await gateway.ok(base);
  t.same([turns.map(({ sampling }) => sampling.temperature), errors, running], [[1], [], 0]);
});

t.test('responses in a session, with resent items or a previous ID', async (t) => {
  const { base, turns } = session();
  const respond = async (fields) => {
    const { response } = (
      await gateway.stream(base + RESPONSES, { tools: RESPONSE_TOOLS, return_token_ids: true, ...fields })
    ).at(-1);
    return { ...response, through: [...response.sglext.prompt_token_ids, ...response.sglext.completion_token_ids[0]] };
  };
  gateway.say(sample(`<think>the cat</think>One\n${hermesCall('ping')}two`));
  const first = await respond({ input: 'Hi' });
  const result = { type: 'function_call_output', call_id: first.output[2].call_id, output: 'ok' };
  const expected = [...first.through, ...(await next('tool', 'ok'))];
  t.strictSame(
    (await respond({ input: [user('Hi'), ...first.output, result], store: false })).sglext.prompt_token_ids,
    expected,
  );
  t.strictSame((await respond({ input: [result], previous_response_id: first.id })).sglext.prompt_token_ids, expected);
  t.strictSame(
    (await turns()).map((turn) => turn.prompt_token_ids.length).slice(1),
    Array(2).fill(expected.length - first.through.length),
    'a turn stores what it added',
  );
});

t.test('a session builds the prompt itself', async (t) => {
  for (const fields of [{ input_ids: [5] }, { truncate_prompt_tokens: 5 }]) {
    const { body } = await gateway.call(session().base + CHAT, { messages: [user('Hi')], ...fields });
    t.equal(body.error.param, Object.keys(fields)[0]);
  }
});

t.test('a turn that was cut short is continued token for token', async (t) => {
  const { base, turn } = session();
  const first = await turn([user('Hi')], byteIds(' the cat'), { max_tokens: 6 });
  const continued = { continue_final_message: true };
  const second = await turn([user('Hi'), assistant(' the c')], sample('at'), continued);
  t.strictSame([second.prompt_token_ids, second.session.match], [first.through, 'continued']);
  const third = await turn([user('Hi'), assistant(' the cat'), user('Go')], sample('x'));
  t.strictSame(third.prompt_token_ids, [...second.through, ...(await next('user', 'Go'))]);
  const { trajectories } = await gateway.ok(`${base}/trajectories`);
  t.strictSame(
    trajectories.map(({ token_ids }) => token_ids),
    [third.through],
  );
  const ended = await turn([user('Hi'), assistant(' the cat')], sample('s'), continued);
  t.equal(ended.session.match, 'unknown', 'a turn that ended cannot go on');
});

t.test('edits that JSON.parse or the hash alone would miss', async (t) => {
  const { turn } = session();
  const history = (reasoning, id) => [
    user('Hi'),
    { ...assistant(''), reasoning, tool_calls: [{ function: { name: 'ping', arguments: `{"id": [${id}]}` } }] },
    { role: 'tool', content: 'ok' },
  ];
  const { message } = await turn(history('AAA', 9007199254740993n), sample('a'));
  const match = async (...edit) => (await turn([...history(...edit), message, user('b')], sample('z'))).session.match;
  t.equal(await match('AAA', 9007199254740993n), 'continued');
  t.equal(await match(undefined, 9007199254740993n), 'continued');
  t.equal(await match('BBB', 9007199254740993n), 'unknown');
  t.equal(await match('AAA', 9007199254740992n), 'unknown');
});

t.test("a session's responses go with it", async (t) => {
  const { base } = session();
  gateway.say(sample('a'));
  const first = await gateway.ok(base + RESPONSES, { input: 'Hi' });
  const second = await gateway.ok(base + RESPONSES, {
    input: [user('Hi'), ...first.output, user('Go')],
    return_token_ids: true,
  });
  t.strictSame(await gateway.ok(`${RESPONSES}/${second.id}`), second);
  await gateway.ok(base, undefined, { method: 'DELETE' });
  t.equal((await gateway.call(`${RESPONSES}/${first.id}`)).status, 404);
  t.equal((await gateway.call(RESPONSES, { input: 'x', previous_response_id: second.id })).status, 404);
});
