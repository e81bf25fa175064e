import t from 'tap';
import { tokens } from '../support/engine-client.js';
import { httpClient } from '../support/http-client.js';
import { startGateway, startWorker, until } from '../support/processes.js';
import { tinyCheckpoint } from '../support/tiny-checkpoint.js';

const model = tinyCheckpoint({ config: { max_position_embeddings: 10_000 } });
// A token takes 512 bytes.
const [small, large] = await Promise.all(
  [1024, 16_384].map((room) =>
    startWorker(['--model', model, '--threads', 1, '--kv-memory', room * 512, '--metrics-port', 0]),
  ),
);
t.teardown(() => Promise.all([small.stop(), large.stop()]));

async function gatewayOf(t, ...workers) {
  const gateway = await startGateway(workers.flatMap(({ address }) => ['--worker', address]));
  t.teardown(() => gateway.stop());
  return httpClient(gateway.url);
}

t.test('loads and metrics report the use of the cache and its preemptions', async (t) => {
  const client = await gatewayOf(t, small);
  const load = async () => (await client.ok('/v1/loads')).loads[0];
  t.match(await load(), { max_total_num_tokens: 1024, num_used_tokens: 0, token_usage: 0, num_preemptions: 0 });

  const reply = client.ok('/v1/completions', { prompt: tokens(1, 10), n: 12, max_tokens: 900, ignore_eos: true });
  const busy = await until(() => load().then((now) => now.num_used_tokens > 0 && now), { interval: 1 });
  t.equal(busy.token_usage, busy.num_used_tokens / 1024);
  t.equal((await reply).usage.completion_tokens, 12 * 900);

  const { num_used_tokens, num_preemptions } = await load();
  t.ok(num_used_tokens === 0 && num_preemptions > 0);
  t.match((await client.ok('/workers')).workers, [{ num_preemptions, max_total_num_tokens: 1024 }]);
  const { metricsPort } = small.logs.find(({ msg }) => msg === 'worker ready');
  const metrics = await (await fetch(`http://127.0.0.1:${metricsPort}/metrics`)).text();
  for (const line of [`preemptions_total ${num_preemptions}`, 'kv_cache_tokens 1024', 'kv_cache_used_tokens 0']) {
    t.match(metrics, `\ntokenwire_worker_${line}\n`);
  }
});

t.test('workers whose default contexts differ share a pool, which serves the shortest', async (t) => {
  const client = await gatewayOf(t, large, small);
  const context = async () => (await client.ok('/server_info')).context_length;
  await until(async () => (await client.ok('/workers')).workers.every(({ is_healthy }) => is_healthy));
  t.equal(await context(), 1024);
  await small.stop();
  await until(async () => (await context()) === 10_000);
  const { usage } = await client.ok('/v1/completions', { prompt: tokens(1, 9000), max_tokens: 1 });
  t.equal(usage.prompt_tokens, 9000);
});
