// Updates by delta. No gateway here shares its --checkpoint-dir with a worker, unless its engines are mocks.
import { existsSync, readdirSync, rmSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { pino } from 'pino';
import t from 'tap';
import { startGateway } from '#gateway/gateway.js';
import { slimeDelta, sparsePatch, tensorsIn, writeFiles } from '../../support/deltas.js';
import { base, checkpoint, engineFleet, root } from '../../support/engine-fleet.js';
import { COMPLETIONS, httpClient } from '../../support/http-client.js';
import { localFleet } from '../../support/local-fleet.js';
import { until } from '../../support/processes.js';
import { needsRedis, startRedis } from '../../support/redis.js';
import { temporaryFolder } from '../../support/tiny-checkpoint.js';
import { uploadFolder } from '../../support/uploads.js';

const folders = [base, ...Array.from({ length: 5 }, () => checkpoint())];
const steps = folders.map(tensorsIn);
const deltaTo = (version, options) => slimeDelta(steps[version - 1], steps[version], { version, ...options });
const uploadDelta = (client, files, commit) => uploadFolder(client, writeFiles(temporaryFolder(), files), commit);
const refused = (status, message, code) => ({ status, body: { error: { message, ...(code && { code }) } } });

const fleet = await localFleet(t, base, [{}, {}]);
const [first, second] = fleet.workers.map(({ address }) => address);

/** An httpClient with the gateway's own `folder`, and `sent()`: the shelves of what it has sent since the last call. */
async function gateway(t, flags) {
  const folder = temporaryFolder();
  const logs = [];
  const options = { port: 0, worker: [first], checkpointDir: folder, weightsRoot: [root], ...flags };
  const { port, pool, close, modelLoaded } = await startGateway(
    options,
    pino({}, { write: (line) => logs.push(JSON.parse(line)) }),
  );
  t.teardown(close);
  await modelLoaded;
  const sets = () => logs.splice(0).flatMap(({ msg, set }) => (msg === 'weights sent' ? set : []));
  const sent = () => sets().map((set) => (set.startsWith('deltas/') ? 'delta' : 'whole'));
  return { ...httpClient(`http://127.0.0.1:${port}`), pool, close, folder, sent };
}

async function answer(client) {
  const body = { prompt: [10, 11, 12], max_tokens: 4, temperature: 0, logprobs: 0, ignore_eos: true };
  const { choices } = await client.ok(COMPLETIONS, body);
  return [(await client.ok('/weight_info')).weight_version, choices[0].logprobs.token_logprobs];
}

/** What each step gives when it is sent whole, to another pool. */
const wanted = [];
const reference = await (await localFleet(t, base)).gateway({ weightsRoot: [root] });
wanted.push((await answer(reference))[1]);
for (const model_path of folders.slice(1)) {
  await reference.ok('/update_weights_from_disk', { model_path });
  wanted.push((await answer(reference))[1]);
}

t.test('uploaded deltas', async (t) => {
  const client = await gateway(t);
  const push = (version, base_version = version - 1, files = deltaTo(version)) =>
    uploadDelta(client, files, { base_version, weight_version: version });
  t.match(await push(1, 'default'), { status: 200 }, 'on the starting weights');
  t.same([await answer(client), client.sent()], [['1', wanted[1]], ['delta']]);

  const cut = { ...deltaTo(2), 'delta.safetensors': deltaTo(2)['delta.safetensors'].subarray(0, -9) };
  const kept = () => readdirSync(client.folder, { recursive: true }).filter((name) => !name.startsWith('.upload-'));
  const before = kept();
  t.match(await push(3), refused(409, /builds on version 2, but version 1 is serving/, 'wrong_base'));
  t.match(await push(3, 1), refused(400, /^upload-\w+ cannot be applied. \S+ fails its checksum/, 'bad_delta'));
  t.match(await push(2, 1, cut), refused(400, /delta.safetensors is cut off/, 'bad_delta'));
  t.match(await push(2, 1, { ...deltaTo(2), 'config.json': '{}' }), refused(400, /changes only tensors/));
  t.match(await uploadFolder(client, folders[2], { base_version: 1 }), refused(400, /has no model.*index.json/));
  t.same([await answer(client), kept()], [['1', wanted[1]], before], 'the pool keeps its weights, and nothing is left');

  t.match(await push(2), { status: 200 });
  t.same([await answer(client), client.sent()], [['2', wanted[2]], ['delta']]);

  client.pool.setWorkers([second]);
  await until(
    () =>
      client.pool.roster
        .workers()
        .map(({ address, condition }) => [address, condition])
        .join() === `${second},serving`,
  );
  t.same(
    [await answer(client), client.sent()],
    [
      ['2', wanted[2]],
      ['delta', 'delta'],
    ],
    'a worker catches up',
  );
  await client.close();

  const next = await gateway(t, { worker: [second] });
  t.match(await uploadDelta(next, deltaTo(3), { base_version: 2 }), { status: 200 }, 'the base comes from a worker');
  t.same([await answer(next), next.sent()], [['3', wanted[3]], ['delta']]);
});

t.test("slime's folders, through gateways that come and go", needsRedis, async (t) => {
  const { url: redis, stop } = await startRedis();
  t.teardown(stop);
  const source_dir = writeFiles(join(root, 'slime'), {});
  const folderOf = (version) => join(source_dir, `weight_v00000${version}`);
  const local = '/on/the/engine';
  let client = await gateway(t, { redis });
  const pull = (target_version, more) =>
    client.call('/pull_weights', { local_checkpoint_dir: local, source_dir, target_version, ...more });
  const load = (version) =>
    client.call('/update_weights_from_disk', { model_path: local, weight_version: `s${version}` });

  const serving = await answer(client);
  t.match(await pull(0), { status: 200, body: { success: true } });
  for (const version of [1, 2]) writeFiles(folderOf(version), deltaTo(version, { encoding: 'overwrite' }));
  t.match(await Promise.all([pull(2), pull(2)]), [{ status: 200 }, { status: 200 }]);
  t.same(await answer(client), serving, 'a pull switches nothing');
  client = await gateway(t, { redis });
  t.match([await load(2), await load(2)], [{ status: 200 }, { status: 200 }]);
  t.same(await answer(client), ['s2', wanted[2]], 'a gateway that did not see the pull');

  for (const version of [1, 2]) rmSync(folderOf(version), { recursive: true });
  writeFiles(folderOf(3), deltaTo(3));
  client = await gateway(t, { redis });
  t.match([await pull(3), await load(3)], [{ status: 200 }, { status: 200 }]);
  t.same([await answer(client), client.sent()], [['s3', wanted[3]], ['delta']], 'the chain is not read again');

  writeFiles(folderOf(5), deltaTo(5));
  t.match(await pull(5), { status: 400, body: { success: false, message: /weight_v000004 does not exist/ } });
  t.match(await load(5), { status: 400 }, 'an earlier version does not get the label');
  symlinkSync(folders[4], folderOf(4));
  t.match([await pull(5), await load(5)], [{ status: 200 }, { status: 200 }]);
  t.same(await answer(client), ['s5', wanted[5]], 'a version may be whole');

  t.match([await pull(0), await load(0)], [{ status: 200 }, { status: 200 }]);
  t.same(await answer(client), ['s0', wanted[0]], 'a new run begins with the starting weights');

  const outside = writeFiles(temporaryFolder(), deltaTo(1));
  symlinkSync(outside, folderOf(1));
  t.match(await pull(1), refused(403, /not under --weights-root/));
  t.match(await pull(1, { source_dir: outside }), refused(403, /not under --weights-root/));
  t.match(await pull(1, { source_dir: 's3://bucket/run' }), refused(403, /No URL is fetched/));
  t.notOk(existsSync(local));
});

t.test("vLLM's steps, on outside engines of both kinds", async (t) => {
  const pool = await engineFleet(t, ['vllm', 'incremental sglang']);
  const patch_dir = join(root, 'patches');
  const init = (init_info) => pool.call('/init_weight_transfer_engine', { init_info });
  const name = (version) => pool.call('/update_weights', { update_info: { version } });
  const publish = (step, content = sparsePatch(steps[step - 1], steps[step])) =>
    writeFiles(patch_dir, { [`patch-0000000000${10 + step}.safetensors`]: content });

  t.match(await name(1), refused(409, /Call \/init_weight_transfer_engine first/));
  t.match(await init({ patch_dir: temporaryFolder() }), refused(403, /not under --weights-root/));
  t.match(await init({ patch_dir, base_version: 10 }), { status: 200 });
  publish(1);
  publish(2, sparsePatch(steps[1], steps[2]).subarray(0, -4));
  await pool.ok('/start_weight_update', {});
  t.match(await pool.call('/finish_weight_update', {}), refused(409, /No version has been named/));
  t.match(await name(12), refused(400, /patch-000000000012.safetensors is cut off/));
  t.match(await pool.call('/finish_weight_update', {}), refused(400, /is cut off/));
  t.same((await pool.rollout().done).versions, Array(6).fill('default'));

  publish(2);
  t.match([await name(12), await pool.call('/finish_weight_update', {})], [{ status: 200 }, { status: 200 }]);
  pool.folders[12] = folders[2];
  for (const rollout of await Promise.all([pool.rollout().done, pool.rollout({ prompt: [20] }).done])) {
    t.same([rollout.versions, rollout.logprobs], [Array(6).fill('12'), pool.rescored(rollout)]);
  }
  t.match(await name(11), refused(409, /cannot go back to 11/));
  t.match(await init({ patch_dir, base_version: 10 }), { status: 200 });
  t.match(await init({ patch_dir, base_version: 12 }), refused(409, /started from version 10, not 12/));

  await init({ base_model_path: 'org/model', local_checkpoint_dir: '/on/the/engine' });
  const fetchFrom = (body) => pool.call('/fetch_weights', { target_version: 1, ...body });
  t.match(await fetchFrom({ uri: 'gs://bucket/run/delta-00000001' }), refused(403, /No URL is fetched/));
  t.match(await fetchFrom({ sync_dir: root, uri: '/elsewhere' }), refused(400, /^uri: /));
  t.match(await fetchFrom({ sync_dir: root }), refused(400, /delta-00000001 does not exist/));
});
