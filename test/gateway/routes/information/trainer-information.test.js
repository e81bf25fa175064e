// What trainers read about the pool. The patterns are those of a Prometheus text line.
import { pino } from 'pino';
import t from 'tap';
import { startGateway } from '#gateway/gateway.js';
import { COMPLETIONS, httpClient } from '../../../support/http-client.js';
import { startMockWorker } from '../../../support/mock-worker.js';
import { until } from '../../../support/processes.js';

const workers = await Promise.all([1, 2, 3].map(() => startMockWorker()));
const [first, second, remote] = workers;
first.report({
  running: 3,
  queued: 5,
  device: 'cuda:2',
  cache: { capacityTokens: 1024, usedTokens: 256, preemptions: 7 },
});
second.report({
  running: 1,
  queued: 0,
  device: 'cuda:3',
  cache: { capacityTokens: 512, usedTokens: 384, preemptions: 0 },
});
remote.report({ running: 9, queued: 2, device: 'vllm' });

const gateways = await Promise.all(
  [workers, workers.toReversed()].map(async (listed) => {
    const options = { port: 0, worker: listed.map(({ address }) => address), servedModelName: ['a"b\nc'] };
    const gateway = await startGateway(options, pino({ level: 'error' }));
    t.teardown(() => gateway.close());
    await until(() => gateway.pool.roster.workers().length === 3);
    return httpClient(`http://127.0.0.1:${gateway.port}`);
  }),
);
t.teardown(() => workers.forEach((worker) => void worker.close()));

const scrape = async ({ send }) => (await (await send('/metrics')).text()).match(/^vllm:.*/gm).sort();
const line = (name, worker, value, more = '') =>
  `vllm:${name}{engine="${worker.status?.().instance ?? worker}",model_name="a\\"b\\nc"${more}} ${value}`;
const ofSecond = [
  line('num_requests_running', second, 1),
  line('num_requests_waiting', second, 0),
  line('kv_cache_usage_perc', second, 0.75),
  line('num_preemptions_total', second, 0),
  line('cache_config_info', second, 1, ',kv_cache_size_tokens="512"'),
];
const ofRemote = [line('num_requests_running', remote, 9), line('num_requests_waiting', remote, 2)];

t.test("every gateway gives each worker's own load, and no cache that it cannot see", async (t) => {
  const ofFirst = [
    line('num_requests_running', first, 3),
    line('num_requests_waiting', first, 5),
    line('kv_cache_usage_perc', first, 0.25),
    line('num_preemptions_total', first, 7),
    line('cache_config_info', first, 1, ',kv_cache_size_tokens="1024"'),
  ];
  for (const gateway of gateways) t.strictSame(await scrape(gateway), [...ofFirst, ...ofSecond, ...ofRemote].sort());
});

t.test('the server information', async (t) => {
  const [{ ok, url }] = gateways;
  const placement = { host: '127.0.0.1', port: Number(new URL(url).port), nnodes: 1, node_rank: 0, gpu_id_step: 1 };
  t.hasStrict(await ok('/get_server_info'), { ...placement, base_gpu_id: 2, dp_size: 3 });
  const headers = { 'x-forwarded-host': 'rollouts.example', 'x-forwarded-proto': 'https' };
  t.hasStrict(await ok('/server_info', undefined, { headers }), { host: 'rollouts.example', port: 443 });
  t.hasStrict((await ok('/server_info?config_format=json')).vllm_config, {
    model_config: { logprobs_mode: 'processed_logprobs', return_sampling_mask: false, max_model_len: 512 },
    parallel_config: { data_parallel_size: 1 },
    lora_config: null,
    weight_transfer_config: null,
  });
});

t.test('a lost worker leaves no series, and what the gateway holds counts as waiting', async (t) => {
  const [gateway] = gateways;
  first.close();
  await until(async () => (await scrape(gateway)).length === 7);
  t.strictSame(await scrape(gateway), [...ofSecond, ...ofRemote].sort());

  second.close();
  remote.close();
  await until(async () => (await gateway.ok('/get_world_size')).world_size === 0);
  const held = gateway.call(COMPLETIONS, { prompt: 'Hi', n: 4 });
  t.strictSame(await until(() => scrape(gateway)), [line('num_requests_waiting', 'gateway', 4)]);
  await gateway.ok('/abort_requests', {});
  await held;
});
