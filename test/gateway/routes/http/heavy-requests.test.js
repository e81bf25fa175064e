// Large requests give what small ones do, at a bounded cost. Their delays are measured by `npm run bench -- bystander`.
import { once } from 'node:events';
import { request } from 'node:http';
import { json } from 'node:stream/consumers';
import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';
import t from 'tap';
import { inBurst, inSlice, nextSlice } from '#gateway/ground/time-slices.js';
import { MemoryStore } from '#gateway/resources/store/memory-store.js';
import { Tokenizer } from '#gateway/resources/text/tokenizer.js';
import { tokens } from '../../../support/engine-client.js';
import { CHAT, COMPLETIONS, foldChunks, user } from '../../../support/http-client.js';
import { until } from '../../../support/processes.js';
import { scriptedGateway } from '../../../support/scripted-gateway.js';

const gateway = await scriptedGateway(t, { describe: { maxModelLen: 16_384 } });
const plain = (length) => tokens(1, length, 200).map((id) => id + 10);

t.test('a cumulative stream grows in proportion to its output', async (t) => {
  const output = plain(4000);
  gateway.say(output);
  const body = { input_ids: [5], stream: true, return_logprob: true, sampling_params: { max_new_tokens: 4000 } };
  const events = await gateway.ok('/generate', body);
  t.same(events.at(-1).output_ids, output);
  t.ok(events.reduce((sum, { output_ids }) => sum + output_ids.length, 0) < 70 * 4000);
});

t.test('frames of any length fold to the reply without streaming', async (t) => {
  gateway.say(plain(3000), { groups: [3000] });
  const body = {
    prompt: plain(5000),
    n: 2,
    max_tokens: 3000,
    echo: true,
    logprobs: 3,
    prompt_logprobs: 3,
    return_meta_info: true,
    rid: 'r',
  };
  t.same(foldChunks(await gateway.stream(COMPLETIONS, body)), (await gateway.ok(COMPLETIONS, body)).choices);
});

t.test('a body that is parsed on a thread means what a small one does', async (t) => {
  gateway.say([7]);
  const fields = '"prompt": [[1, 2], [3]], "seed": 9007199254740993, "vllm_xargs": {"a": [1, 2.5], "b": [], "c": [-3]}';
  const submitted = async (padding) => {
    await gateway.ok(COMPLETIONS, `{${fields}, "rid": "r", "user": "${'é'.repeat(padding)}"}`);
    return gateway.worker.submissions
      .slice(-2)
      .map(({ promptIds, sampling, arguments: given }) => [promptIds, sampling, given]);
  };
  t.same(await submitted(2 ** 21), await submitted(0));
  t.match(await gateway.call(COMPLETIONS, `{"prompt": [${'1,'.repeat(2 ** 21)}]}`), {
    status: 400,
    text: /not valid JSON/,
  });
  t.match(await gateway.call(COMPLETIONS, `{"prompt": [${'1,'.repeat(2 ** 22)}1]}`), {
    status: 400,
    text: /context length.*4194304/,
  });
  const messages = Array(17).fill(user('x'.repeat(2 ** 20)));
  t.match(await gateway.call(CHAT, { messages }), { status: 400, text: /context length.*16777216/ });
});

t.test('an overlong text is refused from its start alone', async (t) => {
  const calls = t.capture(Tokenizer.prototype, 'encode', Tokenizer.prototype.encode);
  const text = 'good morning '.repeat(600_000);
  for (const [path, body] of [
    [COMPLETIONS, { prompt: text }],
    [CHAT, { messages: [user(text)] }],
    [`/sessions/s${CHAT}`, { messages: [user(text)] }],
    ['/generate', { text }],
  ]) {
    t.match(await gateway.call(path, body), {
      status: 400,
      body: { error: { code: 'context_length_exceeded', message: /16384/ } },
    });
  }
  t.ok(Math.max(...calls().map(({ args }) => args[0].length)) < 30 * 16_384);
  await gateway.ok(COMPLETIONS, { prompt: text.slice(0, 300_000), truncate_prompt_tokens: 5 });
});

t.test('records that could not be held are refused by a limit that is named', async (t) => {
  const body = { prompt: [5], n: 1024, max_tokens: 8191, logprobs: 20 };
  t.match(await gateway.call(COMPLETIONS, body), { status: 400, text: /167751680, past the limit of 134217728/ });
});

t.test('an abort holds for requests that had come, but had not reached a worker', async (t) => {
  const { encode } = Tokenizer.prototype;
  let release;
  t.capture(Tokenizer.prototype, 'encode', async function (...args) {
    await new Promise((resolve) => {
      release = resolve;
    });
    return encode.apply(this, args);
  });
  const pending = gateway.ok(COMPLETIONS, { prompt: 'slow' });
  await until(() => release);
  await gateway.ok('/abort_requests', {});
  release();
  t.equal((await pending).choices[0].finish_reason, 'abort');
  t.not((await gateway.ok(COMPLETIONS, { prompt: [5] })).choices[0].finish_reason, 'abort');
});

t.test('in a burst, control calls go first, and an abort holds for a request whose body is still unread', async (t) => {
  let released = false;
  const work = () => {
    for (const end = performance.now() + 4; !released && performance.now() < end; );
  };
  for (let count = 0; count < 5000; count++) inSlice('arrivals', work);
  const sent = request(gateway.url + COMPLETIONS, { method: 'POST' }).end('{"prompt": [5]}');
  await once(sent, 'finish');
  await gateway.ok('/ready');
  await gateway.ok('/abort_requests', {});
  const later = gateway.ok(COMPLETIONS, { prompt: [5] });
  await gateway.ok('/ready');
  t.ok(inBurst());
  released = true;
  const [reply] = await once(sent, 'response');
  t.equal((await json(reply)).choices[0].finish_reason, 'abort');
  t.not((await later).choices[0].finish_reason, 'abort');
});

t.test('a stream has its turn while a long queue of arrivals is worked off, in order', async (t) => {
  const order = [];
  const arrivals = Array.from({ length: 40 }, async (_, at) => {
    await nextSlice('arrivals');
    await null;
    for (const end = performance.now() + 1; performance.now() < end; );
    order.push(at);
  });
  inSlice('streams', () => void order.push('stream'));
  await Promise.all(arrivals);
  t.ok(order.indexOf('stream') < 10);
  t.same(order.filter(Number.isInteger), [...arrivals.keys()]);
});

t.test('after a slice that overran, the event loop turns before the next lane, and no lane starves', async (t) => {
  const order = [];
  const overrun = () => {
    for (const end = performance.now() + 35; performance.now() < end; );
    order.push('arrival');
    setImmediate(() => order.push('loop'));
  };
  for (let count = 0; count < 3; count++) inSlice('arrivals', overrun);
  inSlice('bulk', () => void order.push('bulk'));
  await nextSlice('arrivals');
  t.match(order.join(), /bulk.*arrival/);
  t.notMatch(order.join(), /arrival,(arrival|bulk)/);
});

t.test("a full memory store takes about its limit, whatever its items' sizes and scripts", async (t) => {
  setFlagsFromString('--expose-gc');
  const used = () => runInNewContext('gc')() ?? process.memoryUsage().heapUsed;
  for (const [text, lists] of [
    ['a', 8],
    ['🦊'.padEnd(4000, 'a'), 1],
  ]) {
    const [before, limit] = [used(), 16 << 20];
    const store = new MemoryStore({ ttlMs: 1e6, recordBytes: limit, totalBytes: limit });
    for (let record = 0; record < 12_000; record++) {
      const items = Array.from({ length: lists }, (_, at) => [
        `history:${record}/${at}`,
        JSON.stringify([text, record]),
      ]);
      await store.append(`chain:${record}`, new Map(items));
    }
    // New records may take three quarters.
    const share = (used() - before) / (0.75 * limit);
    t.ok(share > 0.6 && share < 1.25, `${share}`);
    await store.close();
  }
});
