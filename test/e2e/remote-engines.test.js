// Workers for remote engines behind a gateway, as real processes in front of mock engines.
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { COMPLETIONS, foldChunks, httpClient } from '../support/http-client.js';
import { mockEngine } from '../support/mock-engine.js';
import { startGateway, startServe, startWorker, until } from '../support/processes.js';
import { tinyAdapter } from '../support/tiny-adapter.js';
import { temporaryFolder, tinyCheckpoint } from '../support/tiny-checkpoint.js';

const folder = tinyCheckpoint();
const request = { prompt: [10, 11, 12], max_tokens: 4, return_token_ids: true };
const whole = [13, 14, 15, 16];
const outputs = ({ choices }) => choices.map(({ token_ids }) => token_ids);
const busy = (status) => (_, response) => response.writeHead(status).end('{"message": "The queue is full."}');

/** A gateway that fails a request at its first crash, over one worker and engine for each of `formats`. */
async function fleet(t, formats) {
  const nodes = await Promise.all(
    formats.map(async (format) => {
      const engine = await mockEngine(t, format, folder, { apiKey: 'secret' });
      const flags = ['--engine-api-key', 'secret', '--model', folder, '--max-model-len', 100, '--max-num-seqs', 4];
      const worker = await startWorker([...flags, '--engine', format, '--engine-url', engine.url]);
      t.teardown(() => worker.stop());
      return { engine, worker };
    }),
  );
  const gateway = await startGateway(['--worker', ...nodes.map(({ worker }) => worker.address), '--crash-retries', 0]);
  t.teardown(() => gateway.stop());
  const client = httpClient(gateway.url);
  const conditions = async () => (await client.ok('/workers')).workers.map(({ condition }) => condition);
  await until(async () => (await conditions()).every((condition) => condition === 'serving'));
  return { nodes, client, conditions };
}

for (const format of ['vllm', 'sglang']) {
  t.test(`${format}: one engine`, async (t) => {
    const { client, nodes } = await fleet(t, [format]);
    const [{ engine }] = nodes;

    await t.test('gets the trace context, where there is one', async (t) => {
      const headers = { traceparent: `00-${'a'.repeat(32)}-${'b'.repeat(16)}-01`, tracestate: 'vendor=1' };
      for (const options of [{ headers }, {}]) t.same(outputs(await client.ok(COMPLETIONS, request, options)), [whole]);
      t.match(engine.requests[0].headers, headers);
      t.notOk('traceparent' in engine.requests[1].headers);
    });

    await t.test('gets a seed, whether or not the client gave one', async (t) => {
      for (const seed of [undefined, -1, 7]) await client.ok(COMPLETIONS, { ...request, seed });
      const sent = engine.requests.slice(-3).map(({ sampling_params: all }) => 'seed' in all || 'sampling_seed' in all);
      t.same(sent, [true, true, true]);
    });

    await t.test('is tried again while it is busy', async (t) => {
      const answers = [429, 503, 429, 503].map(busy);
      engine.answer = (body, response, stream) => (answers.pop() ?? stream)(body, response);
      t.same(outputs(await client.ok(COMPLETIONS, request)), [whole]);
    });

    await t.test('may have room for only one choice, which is not interrupted for the others', async (t) => {
      let [taken, refused] = [false, 0];
      engine.holdAt = 2;
      engine.answer = async (body, response, stream) => {
        if (taken) return ++refused && busy(429)(body, response);
        taken = true;
        await stream(body, response);
        taken = false;
      };
      const reply = client.ok(COMPLETIONS, { ...request, n: 3, frequency_penalty: 1 });
      await until(() => refused > 4);
      engine.holdAt = Infinity;
      t.same(outputs(await reply), [whole, whole, whole]);
    });
  });
}

t.test('two engines', async (t) => {
  const { client, nodes, conditions } = await fleet(t, ['vllm', 'sglang']);
  const complete = (fields) => client.ok(COMPLETIONS, { ...request, ...fields });
  await complete();
  const [home, other] = nodes[0].engine.requests.length > 0 ? nodes : nodes.toReversed();

  await t.test('a request leaves one that takes nothing', async (t) => {
    home.engine.answer = busy(503);
    t.same([outputs(await complete()), home.engine.requests.length, other.engine.requests.length], [[whole], 2, 1]);
    home.engine.answer = undefined;
  });

  await t.test('on SIGTERM a sequence moves if it can, and otherwise finishes where it is', async (t) => {
    // The last request went to the other engine, and requests with its prompt follow it there.
    const [leaving, staying] = [other, home];
    leaving.engine.holdAt = 2;
    const begin = async (fields, running) => {
      const response = await client.send(COMPLETIONS, { ...request, ...fields, stream: true });
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      let text = '';
      const readUntil = async (enough) => {
        while (!enough()) {
          const { value, done } = await reader.read();
          if (done) return;
          text += value;
        }
      };
      await readUntil(() => text.includes('"token_ids":[13'));
      await until(() => leaving.engine.open === running);
      return async () => {
        await readUntil(() => false);
        const chunks = text.match(/^data: \{.*/gm).map((line) => JSON.parse(line.slice(6)));
        return outputs({ choices: foldChunks(chunks) });
      };
    };
    const plain = await begin({}, 1);
    const constrained = await begin({ regex: 'a+' }, 2);
    // The worker has four slots, so one of these choices waits in its queue.
    const penalized = await begin({ n: 3, presence_penalty: 1 }, 4);
    const before = staying.engine.requests.length;
    const exit = leaving.worker.stop('SIGTERM');
    await until(async () => (await conditions()).includes('draining'));
    t.same(await plain(), [whole]);
    leaving.engine.holdAt = Infinity;
    t.same([await constrained(), await penalized()], [[whole], [whole, whole, whole]]);
    t.same([staying.engine.requests.length - before, await exit], [1, 0]);
  });
});

for (const [format, field, prefix] of [
  ['vllm', 'model', '/v1'],
  ['sglang', 'lora_path', ''],
]) {
  t.test(`${format}: each version of an adapter has a name of its own in the engine`, async (t) => {
    const [engine, root] = [await mockEngine(t, format, folder), temporaryFolder()];
    const server = await startServe([
      '--model',
      folder,
      '--engine',
      format,
      '--engine-url',
      engine.url,
      '--enable-lora',
      '--weights-root',
      root,
    ]);
    t.teardown(() => server.stop());
    const client = httpClient(server.url);
    const load = (seed) =>
      client.ok('/load_lora_adapter', {
        lora_name: 'a',
        lora_path: tinyAdapter(folder, { seed, folder: root }).folder,
      });
    await load(1);
    engine.holdAt = 2;
    const reply = await client.send(COMPLETIONS, { ...request, model: 'a', stream: true });
    const chunks = reply.body.pipeThrough(new TextDecoderStream())[Symbol.asyncIterator]();
    let text = '';
    while (!text.includes('14]')) text += (await chunks.next()).value;
    await load(2);
    engine.holdAt = Infinity;
    for await (const chunk of chunks) text += chunk;
    const { sglext } = JSON.parse(/^data: (.*sglext.*)$/m.exec(text)[1]);
    t.same(sglext.completion_token_ids, [whole]);
    t.match(sglext.weight_versions, [
      [
        { version: '1', end: 2, adapter: 'a' },
        { version: '2', end: 4 },
      ],
    ]);

    await until(() => engine.adapterCalls.length === 3);
    const [first, second] = engine.requests.map((body) => body[field]);
    t.not(first, second);
    const calls = [
      ['load', first],
      ['load', second],
      ['unload', first],
    ];
    t.match(
      engine.adapterCalls,
      calls.map(([verb, lora_name]) => ({ path: `${prefix}/${verb}_lora_adapter`, lora_name })),
    );
    t.ok(existsSync(join(engine.adapterCalls[1].lora_path, 'adapter_config.json')));
  });
}
