import { existsSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { CHAT, user } from '../../support/http-client.js';
import { localFleet } from '../../support/local-fleet.js';
import { until } from '../../support/processes.js';
import { temporaryFolder, tinyCheckpoint } from '../../support/tiny-checkpoint.js';

const input_ids = Array.from({ length: 70 }, (_, at) => 3 + ((at * 37) % 300));
const request = (model, max_new_tokens = 24) => ({
  model,
  input_ids,
  return_logprob: true,
  sampling_params: { max_new_tokens, seed: 7, ignore_eos: true },
});
const draws = ({ meta_info }) => meta_info.output_token_logprobs;

async function training(t, checkpoint, engine) {
  const root = temporaryFolder();
  const fleet = await localFleet(t, tinyCheckpoint(checkpoint), [engine]);
  const client = await fleet.gateway({ weightsRoot: [root], keepCheckpoints: 1 });
  const update = (seed) =>
    client.ok('/update_weights', {
      weight_dir: tinyCheckpoint({ ...checkpoint, seed, folder: join(root, `${seed}`) }),
    });
  return { ...client, fleet, update, sample: (...given) => client.ok('/generate', request(...given)) };
}

t.test('a snapshot samples as its weights did while they served', async (t) => {
  const { ok, call, send, fleet, update, sample } = await training(t, { tied: true }, {});
  const expected = {};
  for (const [name, version] of [
    ['start', 'default'],
    ['eval/1', '1'],
  ]) {
    expected[name] = draws(await sample());
    t.same(await ok('/snapshots', { name }), { name, weight_version: version });
    t.same(await ok('/snapshots', { name }), { name, weight_version: version }, 'the call can be repeated');
    await update(Object.keys(expected).length + 1);
  }
  await update(4);
  expected.default = draws(await sample());
  t.equal(new Set(Object.values(expected).map(String)).size, 3);

  const names = Object.keys(expected);
  const check = async (when) => {
    // All are queued first, so that they share steps.
    await ok('/pause?mode=wait&clear_cache=false', {});
    const replies = Promise.all(names.map((name) => sample(name)));
    await until(async () => (await ok('/workers')).workers.some(({ queued }) => queued === 3), { interval: 2 });
    await ok('/resume', {});
    t.strictSame((await replies).map(draws), Object.values(expected), when);
    return (await replies).map(({ meta_info }) => meta_info);
  };
  t.match(await check('beside the live weights, three updates later'), [
    { cached_tokens: 0, weight_versions: [{ version: 'default', model: 'start' }] },
    { cached_tokens: 0, weight_versions: [{ version: '1', model: 'eval/1' }] },
    { cached_tokens: 69, weight_versions: [{ version: '3', model: undefined }] },
  ]);
  await ok('/sleep', {});
  await ok('/wake_up', {});
  await check('after a sleep');

  t.match((await ok('/v1/models')).data, [{}, { id: 'start', parent: 'tiny' }, { id: 'eval/1', weight_version: '1' }]);
  t.same(await ok('/weight_info?model=eval/1'), { weight_version: '1' });
  t.match(await call('/snapshots', { name: 'start' }), { status: 409, body: { error: { code: 'snapshot_exists' } } });
  t.equal((await call('/snapshots', { name: 'tiny' })).status, 400);
  t.equal((await call('/update_weight_version', { new_version: 9, model: 'start' })).status, 400);
  t.equal((await call('/generate', request('strat'))).status, 404);

  await ok(`/sessions/s${CHAT}`, { messages: [user('Hi')], max_tokens: 2, model: 'start' });
  t.match((await ok('/sessions/s')).turns, [{ model: 'start', weight_versions: [{ model: 'start' }] }]);

  const [old] = fleet.workers;
  const [{ checkpointDigest }] = fleet.gateways[0].pool.roster.state.snapshots.slice(1);
  await old.server.close(0);
  const waiting = sample('eval/1');
  const restarted = await fleet.startWorker({}, { port: old.server.port, checkpointDir: temporaryFolder() });
  t.strictSame(draws(await waiting), expected['eval/1'], 'a request waits while a new worker is sent the files');
  await check('on a worker that has started again');

  await ok('/pause?mode=keep', {});
  const cut = sample('eval/1');
  await until(async () => (await ok('/workers')).workers[0].queued, { interval: 2 });
  for (const name of ['eval%2F1', 'start']) await ok(`/snapshots/${name}`, undefined, { method: 'DELETE' });
  t.equal((await cut).meta_info.finish_reason.type, 'abort', 'a deletion ends its requests');
  await ok('/resume', {});
  t.equal((await call('/generate', request('start'))).status, 404, 'and its name does not fall to the policy');
  t.equal((await send('/snapshots/start', undefined, { method: 'DELETE' })).status, 404);
  t.ok(existsSync(join(fleet.checkpointDir, checkpointDigest)));
  await update(5);
  t.notOk(existsSync(join(fleet.checkpointDir, checkpointDigest)));

  await ok('/snapshots', { name: 'last' });
  await restarted.server.close(0);
  await fleet.startWorker({}, { port: old.server.port }, { holdSnapshot: undefined });
  await until(async () => (await ok('/workers')).workers[0].is_healthy, { interval: 5 });
  t.same((await ok('/workers')).workers[0].lacked_snapshots, ['last']);
  t.equal((await sample()).output_ids.length, 24, 'a worker that lacks a snapshot serves the live weights');
  t.match(await call('/generate', request('last')), { status: 500, text: /lacks the snapshot/ });
  t.match(await call('/snapshots', { name: 'more' }), { status: 501, text: /serves one set of weights/ });
});

t.test('a snapshot that is made again under its name has none of the old turns', async (t) => {
  const { ok, update } = await training(t, { tied: true }, {});
  const turn = async (ids) => {
    const { output_ids } = await ok('/sessions/s/generate', { ...request('frozen', 2), input_ids: ids });
    return [...ids, ...output_ids, 5];
  };
  await ok('/snapshots', { name: 'frozen' });
  const old = await turn(await turn([3, 4]));
  await ok('/snapshots/frozen', undefined, { method: 'DELETE' });
  await update(2);
  await ok('/snapshots', { name: 'frozen' });
  await turn(await turn(old));
  const { turns } = await ok('/sessions/s');
  t.strictSame(
    turns.map(({ parent }) => parent),
    [null, turns[0].id, null, turns[2].id],
  );
});

t.test(
  'its tokens and label stay the same through an update in their midst, on a hybrid mixture in int8',
  async (t) => {
    const { ok, send, update, sample } = await training(t, { architecture: 'qwen3_5_moe_text' }, { quantize: 'int8' });
    const expected = draws(await sample(undefined, 400));
    await ok('/snapshots', { name: 'start' });
    const replies = Promise.all([sample('start', 400), sample(undefined, 400)]);
    await until(async () => (await ok('/workers')).workers[0].running, { interval: 1 });
    await send('/pause_generation', { mode: 'in_place' });
    await update(2);
    await ok('/resume', {});
    const [frozen] = await replies;
    t.strictSame(draws(frozen), expected);
    t.strictSame(frozen.meta_info.weight_versions, [{ version: 'default', start: 0, end: 400, model: 'start' }]);
  },
);
