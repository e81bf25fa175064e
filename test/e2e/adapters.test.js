// Adapters over HTTP, on real processes. The expected logprobs are those of checkpoints with each adapter merged in.
import { readdirSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { largestGap, localEngine, tokens } from '../support/engine-client.js';
import { CHAT, COMPLETIONS, httpClient, ROUTES, user } from '../support/http-client.js';
import { startMockWorker } from '../support/mock-worker.js';
import { freePort, startGateway, startProcess, startServe, startWorker, until } from '../support/processes.js';
import { tinyAdapter } from '../support/tiny-adapter.js';
import { temporaryFolder, tinyCheckpoint } from '../support/tiny-checkpoint.js';

const [root, kept] = [temporaryFolder(), temporaryFolder()];
const config = { max_position_embeddings: 8192 };
const model = tinyCheckpoint({ config });
const [first, second] = [1, 2].map((seed) => tinyAdapter(model, { seed, folder: join(root, `${seed}`) }));
const judges = await Promise.all([first, second].map(({ merged }) => localEngine(merged({ config }))));
const workerFlags = ['--model', model, '--checkpoint-dir', kept, '--threads', 1, '--enable-lora', '--max-loras', 2];
const ports = [await freePort(), await freePort()];
const workers = await Promise.all(ports.map((port) => startWorker([...workerFlags, '--port', port])));
const gatewayFlags = ['--weights-root', root, '--checkpoint-dir', kept, '--served-model-name', 'tiny'];
const gateways = await Promise.all(
  [0, 1].map(() => startGateway([...gatewayFlags, '--worker', ...workers.map(({ address }) => address)])),
);
t.teardown(() =>
  Promise.all([...[...workers, ...gateways].map((each) => each.stop()), ...judges.map(({ target }) => target.close())]),
);
const [client, other] = gateways.map(({ url }) => httpClient(url));
const serving = async () => (await client.ok('/workers')).workers.filter(({ is_healthy }) => is_healthy).length;
await until(async () => (await serving()) === 2);

const prompt = tokens(1, 70);
const load = (name, { folder }, fields) =>
  client.call('/v1/load_lora_adapter', { lora_name: name, lora_path: folder, ...fields });
const sample = (fields, through = other) =>
  through.ok(COMPLETIONS, {
    prompt,
    model: 'policy',
    logprobs: 0,
    ignore_eos: true,
    return_token_ids: true,
    ...fields,
  });
const running = () => until(async () => (await client.ok('/v1/loads')).loads[0].num_running_reqs > 0, { interval: 1 });

/** The largest gap between a span's logprobs and a judge's. */
async function gapOf({ choices: [{ token_ids, logprobs }] }, judge, { start = 0, end = token_ids.length } = {}) {
  const { scores } = await judge.generate({
    promptIds: [...prompt, ...token_ids.slice(0, end)],
    scoreFrom: 70 + start,
    maxTokens: 0,
  });
  return largestGap(logprobs.token_logprobs.slice(start, end), scores);
}

t.test('an adapter serves on every route and gateway, and labels its tokens', async (t) => {
  t.match(await other.call(COMPLETIONS, { prompt, model: 'policy' }), { status: 404 });
  for (let repeat = 0; repeat < 2; repeat++) t.match(await load('policy', first), { body: { weight_version: '1' } });
  t.match((await other.ok('/v1/models')).data, [
    { id: 'tiny', parent: null },
    { id: 'policy', parent: 'tiny' },
  ]);
  const reply = await sample();
  t.ok((await gapOf(reply, judges[0])) < 1e-4);
  const span = { version: '1', adapter: 'policy', base_version: 'default', start: 0, end: 16 };
  t.same(reply.sglext.weight_versions, [[span]]);
  t.same((await sample({ model: null, ...reply.sglext.sampling })).choices, reply.choices, 'the settings reproduce it');
  t.ok((await gapOf(await sample({ model: 'tiny' }), judges[0])) > 0.1, 'the base model stays');

  const fields = { max_tokens: 16, ignore_eos: true };
  for (const { path, input } of ROUTES) {
    const { sglext, model } = await other.ok(path, { ...input, ...fields, model: 'policy', return_token_ids: true });
    t.same([model, sglext.weight_versions], ['policy', [[span]]], path);
  }
  const batch = await other.ok('/generate', {
    input_ids: [prompt, prompt],
    lora_path: [null, 'policy'],
    sampling_params: fields,
  });
  t.same(
    batch.map(({ meta_info }) => meta_info.weight_versions[0].adapter),
    [undefined, 'policy'],
  );
  const tokenLevel = await other.ok('/inference/v1/generate', {
    model: 'policy',
    token_ids: prompt,
    sampling_params: fields,
  });
  t.same(tokenLevel.choices[0].weight_versions, [span]);
  t.match(await other.call('/generate', { input_ids: prompt, lora_path: 'absent' }), { status: 404 });

  const turn = () =>
    other.ok(
      `/sessions/a${CHAT}`,
      { messages: [user('Hi')], model: 'policy', ...fields, return_token_ids: true },
      { headers: { 'idempotency-key': 'k' } },
    );
  t.same(
    [(await turn()).sglext.weight_versions, (await turn()).sglext.weight_versions],
    [[[span]], [[span]]],
    'a replay too',
  );
  const audit = startProcess(process.execPath, ['dist/cli/main.js', 'audit', 'a', '--url', other.url, '--json']);
  await audit.exited;
  t.match(JSON.parse(audit.output()).turns, [
    { status: 'ok', checked_tokens: 16, weight_versions: ['policy:1@default'] },
  ]);
});

t.test(
  'a sequence goes on through a replacement and the loss of its worker, and the adapter outlives its folder',
  async (t) => {
    const pending = sample({ max_tokens: 1500 });
    await running();
    await client.ok('/pause?mode=recompute', {});
    t.match(await load('policy', second), { body: { weight_version: '2' } });
    rmSync(second.folder, { recursive: true });
    const busy = (await client.ok('/workers')).workers.findIndex(({ load }) => load > 0);
    await workers[busy].stop();
    workers[busy] = await startWorker([...workerFlags, '--port', ports[busy]]);
    await until(async () => (await serving()) === 2);
    await workers[1 - busy].stop();
    await client.ok('/resume', {});
    const reply = await pending;
    const [spans] = reply.sglext.weight_versions;
    t.same(
      spans.map(({ version }) => version),
      ['1', '2'],
    );
    for (const [at, span] of spans.entries()) t.ok((await gapOf(reply, judges[at], span)) < 1e-4);
  },
);

t.test('unloading aborts, and a name that comes back counts on', async (t) => {
  const pending = sample({ max_tokens: 8000 });
  await running();
  for (let repeat = 0; repeat < 2; repeat++) await client.ok('/unload_lora_adapter', { lora_name: 'policy' });
  t.match(await pending, { choices: [{ finish_reason: 'abort' }], metadata: { weight_version: '2' } });
  t.match(await other.call(COMPLETIONS, { prompt, model: 'policy' }), { status: 404 });
  t.match(await client.call('/unload_lora_adapter', { lora_name: 'absent' }), { status: 404 });
  t.match(await load('policy', first), { body: { weight_version: '3' } });
});

t.test('a bad load changes nothing', async (t) => {
  const before = readdirSync(join(kept, 'adapters'));
  const edit = (all) => all.map((tensor) => ({ ...tensor, name: `actor.${tensor.name}` }));
  const refused = async (reply, status, message) => t.match(await reply, { status, body: { error: { message } } });
  await refused(load('policy', tinyAdapter(model, { edit, folder: join(root, 'odd') })), 400, /actor\..*lora_A/);
  await refused(load('policy', { folder: root }), 400, /no adapter_config\.json/);
  await refused(load('policy', { folder: model }), 403, /--weights-root/);
  await refused(load('tiny', first), 400, /base model/);
  await load('twin', first, { weight_version: 7 });
  const changed = tinyAdapter(model, { seed: 3, folder: join(root, 'changed') });
  await refused(load('twin', changed, { weight_version: 7 }), 409, /Version "7" is serving/);
  t.same(readdirSync(join(kept, 'adapters')), before);
  t.match((await sample({ model: 'twin' })).metadata, { weight_version: '7' });
  t.ok((await gapOf(await sample(), judges[0])) < 1e-4);
});

t.test('a worker that takes no adapters blocks a load, and gets no traffic once the fleet has one', async (t) => {
  const mock = await startMockWorker();
  const gateway = await startGateway([...gatewayFlags, '--worker', mock.address]);
  t.teardown(() => Promise.all([gateway.stop(), mock.close()]));
  const pool = httpClient(gateway.url);
  await until(() => pool.ok('/health'));
  t.match(await pool.call('/load_lora_adapter', { lora_name: 'a', lora_path: first.folder }), {
    status: 501,
    body: { message: /--enable-lora/ },
  });
  mock.report({ state: { epoch: 1, weightVersion: 'default', adapters: [{ name: 'a', digest: 'ab', version: '1' }] } });
  t.ok(await until(async () => (await pool.ok('/workers')).workers[0].condition === 'behind'));
});

t.test('--lora-modules loads at start-up', async (t) => {
  const server = await startServe([
    '--model',
    model,
    '--lora-modules',
    `policy=${first.folder}`,
    JSON.stringify({ name: 'b', path: first.folder }),
  ]);
  t.teardown(() => server.stop());
  for (const name of ['policy', 'b'])
    t.ok((await gapOf(await sample({ model: name }, httpClient(server.url)), judges[0])) < 1e-4);
  await t.rejects(startServe(['--model', model, '--lora-modules', `a=${root}`]), /no adapter_config/);
});
