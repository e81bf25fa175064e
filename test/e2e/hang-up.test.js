// A client that hangs up frees its place on a real worker, whatever its request was doing.
import t from 'tap';
import { COMPLETIONS, httpClient, ROUTES, user } from '../support/http-client.js';
import { startServe, until } from '../support/processes.js';
import { tinyCheckpoint } from '../support/tiny-checkpoint.js';

const CONTEXT = 65_536;
const folder = tinyCheckpoint({ config: { max_position_embeddings: CONTEXT } });
const server = await startServe(['--model', folder, '--threads', 1, '--max-num-seqs', 1, '--max-model-len', CONTEXT]);
const client = httpClient(server.url);
t.teardown(() => server.stop());

async function load(running, queued) {
  await until(async () => {
    const [{ num_running_reqs, num_waiting_reqs }] = (await client.ok('/v1/loads')).loads;
    return num_running_reqs === running && num_waiting_reqs === queued;
  });
}

/** Starts a request that would take minutes, and returns the function that hangs up on it. */
function begin(path, body) {
  const controller = new AbortController();
  const call = client.call(path, { ignore_eos: true, max_tokens: 64_000, ...body }, { signal: controller.signal });
  return async (t) => {
    controller.abort();
    await t.rejects(call, { name: 'AbortError' });
  };
}

for (const { path, input } of ROUTES) {
  for (const stream of [false, true]) {
    t.test(`${path}, stream ${stream}`, async (t) => {
      const decoding = begin(path, { ...input, stream });
      await load(1, 0);
      const queued = begin(path, { ...input, stream });
      await load(1, 1);
      await queued(t);
      await load(1, 0);
      await decoding(t);
      await load(0, 0);

      const text = '?'.repeat(64_000);
      const long = 'messages' in input ? { messages: [user(text)] } : { [Object.keys(input)[0]]: text };
      const prefilling = begin(path, { ...long, stream, max_tokens: 1000, cache_salt: `${path}${stream}` });
      await load(1, 0);
      t.equal((await client.call('/health')).status, 200, 'health answers during a long prefill');
      await prefilling(t);
      await load(0, 0);
      t.equal(
        (await client.ok(COMPLETIONS, { prompt: 'x', max_tokens: 2, ignore_eos: true })).usage.completion_tokens,
        2,
      );
    });
  }
}

t.test('none of them ran to its end', async (t) => {
  const ended = server.logs.filter(({ name, msg }) => name === 'gateway' && msg === 'request ended');
  t.equal(ended.filter(({ outcome }) => outcome === 'cancelled').length, 18);
  t.ok(ended.filter(({ promptTokens }) => promptTokens >= 64_000).every(({ outputTokens }) => outputTokens === 0));
  t.notMatch(server.output(), '????', 'no prompt text is logged');
});
