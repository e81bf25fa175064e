// Sleep and wake over HTTP, on real workers. A seed's sample is the same to the bit, so any loss would show.
import { readFileSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { status } from '@grpc/grpc-js';
import t from 'tap';
import { tokens } from '../support/engine-client.js';
import { httpClient } from '../support/http-client.js';
import { startMockWorker } from '../support/mock-worker.js';
import { startGateway, startWorker, until } from '../support/processes.js';
import { temporaryFolder, tinyCheckpoint } from '../support/tiny-checkpoint.js';

const [root, kept] = [temporaryFolder(), temporaryFolder()];
const config = { max_position_embeddings: 4096, head_dim: 256 };
const [model, next] = [1, 2].map((seed) => tinyCheckpoint({ seed, config, folder: join(root, `${seed}`) }));
const [worker, judge] = await Promise.all(
  [model, next].map((folder) => startWorker(['--model', folder, '--checkpoint-dir', kept, '--threads', 1])),
);
t.teardown(() => Promise.all([worker.stop(), judge.stop()]));

async function gatewayOf(t, { address }, ...flags) {
  const gateway = await startGateway(['--worker', address, '--weights-root', root, '--checkpoint-dir', kept, ...flags]);
  t.teardown(() => gateway.stop());
  const client = httpClient(gateway.url);
  await client.ok('/is_sleeping');
  return client;
}

const [client, other, judged] = await Promise.all([worker, worker, judge].map((each) => gatewayOf(t, each)));
const sample = async (through, fields) => {
  const body = {
    prompt: tokens(1, 70),
    seed: 1,
    n: 2,
    logprobs: 0,
    ignore_eos: true,
    return_token_ids: true,
    ...fields,
  };
  const { choices } = await through.ok('/v1/completions', body);
  return choices.map(({ token_ids, logprobs, finish_reason }) => ({ token_ids, logprobs, finish_reason }));
};
const load = async () => (await client.ok('/v1/loads')).loads[0];
const asleep = async () => (await other.ok('/is_sleeping')).is_sleeping;

t.test('running requests go on after a wake, and new ones wait for it', async (t) => {
  rmSync(model, { recursive: true });
  const expected = await sample(client, { max_tokens: 600 });
  const running = sample(client, { max_tokens: 600 });
  await until(async () => (await load()).num_running_reqs === 2, { interval: 1 });
  for (let repeat = 0; repeat < 2; repeat++) await client.ok('/sleep?level=2', {});
  t.ok(await asleep());
  const waiting = sample(other, { max_tokens: 600 });
  await until(async () => (await load()).num_waiting_reqs === 4);
  t.match(await load(), { num_running_reqs: 0, num_used_tokens: 0 });

  await client.ok('/pause?mode=wait', {});
  await client.ok('/resume', {});
  await client.ok('/wake_up?tags=weights', {});
  t.ok(await asleep(), 'neither a resume nor the weights alone wake it');
  await client.ok('/pause?mode=keep', {});
  for (let repeat = 0; repeat < 2; repeat++) await other.ok('/wake_up?tags=weights&tags=kv_cache', {});
  t.notOk(await asleep());
  t.same(await Promise.all([running, waiting]), [expected, expected]);
});

t.test('a sleep frees the cache, and an update during it is what wakes', async (t) => {
  const resident = () =>
    Number(/VmRSS:\s*(\d+)/.exec(readFileSync(`/proc/${worker.child.pid}/status`, 'utf8'))[1]) / 1024;
  // A token takes 8 KiB.
  await sample(client, { prompt: Array.from({ length: 80 }, (_, seed) => tokens(seed, 128)), n: 1, max_tokens: 1 });
  const before = process.platform === 'linux' && resident();
  await client.ok('/release_memory_occupation', { tags: ['weights', 'kv_cache'] });
  if (before) t.ok(before - resident() > 60, `${before - resident()} MiB`);

  await client.ok('/update_weights_from_disk', { model_path: next });
  t.ok(await asleep());
  await client.ok('/resume_memory_occupation', { tags: null });
  t.same(await sample(client), await sample(judged));
});

t.test('mode=abort ends what runs', async (t) => {
  const running = sample(client, { max_tokens: 4000 });
  await until(async () => (await load()).num_running_reqs === 2);
  await client.ok('/sleep?mode=abort', {});
  t.match(await running, [{ finish_reason: 'abort' }, { finish_reason: 'abort' }]);
  t.match(await client.call('/wake_up?tags=wieghts', {}), { status: 400 });
  await client.ok('/wake_up', {});
});

t.test('a wake that finds too little memory says so, leaves the pool asleep, and can be tried again', async (t) => {
  let error = { code: status.INVALID_ARGUMENT, details: 'cuda:0 has too little free memory to wake.' };
  const mock = await startMockWorker({ prepareWake: () => error && Promise.reject(error) });
  const state = () => mock.calls.findLast(({ method }) => method === 'applyState').request.state;
  t.teardown(() => mock.close());
  const pool = await gatewayOf(t, mock);
  t.match(await pool.call('/sleep', {}), { status: 501, body: { error: { message: /cannot sleep/ } } });

  mock.report({ canSleep: true });
  await pool.ok('/sleep', {});
  const { epoch } = state();
  t.match(await pool.call('/wake_up', {}), { status: 503, body: { error: { message: /still asleep.*too little/ } } });
  t.match(state(), { asleep: true, epoch: epoch + 1 }, 'a worker that had taken its memory gives it up again');
  error = undefined;
  await pool.ok('/wake_up', {});
  t.notOk(state().asleep);
});
