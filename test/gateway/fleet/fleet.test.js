import { readdirSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { status as grpc } from '@grpc/grpc-js';
import { Registry } from 'prom-client';
import t from 'tap';
import { Fleet } from '#gateway/fleet/fleet.js';
import { openStore } from '#gateway/resources/store/open-store.js';
import { v1 } from '#proto/contract.js';
import { counted, counting, mockWorker, runJob, startPool } from '../../support/pool.js';
import { until } from '../../support/processes.js';
import { needsRedis, startRedis } from '../../support/redis.js';
import { temporaryFolder, tinyCheckpoint } from '../../support/tiny-checkpoint.js';

const { PAUSE_MODE_ABORT, PAUSE_MODE_KEEP, PAUSE_MODE_UNSPECIFIED, PAUSE_MODE_WAIT } = v1.PauseMode;
const root = temporaryFolder();
const [one, two, three] = [1, 2, 3].map((seed) => tinyCheckpoint({ seed, folder: join(root, `${seed}`) }));
const versions = (workers) => workers.map((worker) => worker.status().state.weightVersion);
const callsOf = (worker, name) => worker.calls.filter(({ method }) => method === name);
const failWith = (code, details) => Promise.reject({ code, details });

/** Two workers with the given options, and a way to start gateways that share a store and a checkpoint folder. */
async function cluster(t, { options = [{}, {}], redis, ...poolOptions } = {}) {
  const workers = await Promise.all(options.map((each) => mockWorker(t, each)));
  const checkpointDir = temporaryFolder();
  const store = openStore({ redis }, { info() {}, warn() {} });
  t.teardown(() => store.close());
  const gateway = async (members = workers) => {
    const { pool, logger } = await startPool(t, members, poolOptions);
    const fleet = new Fleet({ weightsRoot: [root], checkpointDir }, { pool, store, logger, registry: new Registry() });
    t.teardown(() => fleet.close());
    return { pool, fleet };
  };
  return { workers, checkpointDir, store, gateway, ...(await gateway()) };
}

function gate() {
  let open;
  const opened = new Promise((resolve) => {
    open = resolve;
  });
  return { open, wait: () => opened };
}

t.test('labels count up, a repeat changes nothing, and old checkpoints go', async (t) => {
  const { fleet, workers, checkpointDir } = await cluster(t);
  const steps = [
    [{ folder: one }, '1', 1],
    [{ folder: one }, '1', 1],
    [{ folder: two, label: '41' }, '41', 2],
    [{ folder: two, label: '41', abort: true }, '41', 2],
    [{ folder: three }, '42', 3],
    [{ folder: three, label: 'best' }, 'best', 4],
    [{ folder: one }, '43', 5],
    [{ folder: two, label: '7' }, '7', 6],
    [{ folder: one }, '44', 7],
  ];
  for (const [update, label, epoch] of steps) {
    t.equal(await fleet.updateWeights(update), label);
    t.same([versions(workers), workers[0].status().state.epoch], [[label, label], epoch]);
  }
  t.same(callsOf(workers[0], 'abort'), []);
  t.equal(readdirSync(checkpointDir).length, 2);
  t.ok(readdirSync(checkpointDir).includes(workers[0].status().state.checkpointDigest));
});

t.test('the serving label cannot be given to other weights, but an older one can', async (t) => {
  const { fleet, workers, checkpointDir } = await cluster(t);
  const inUse = { status: 409, code: 'label_in_use' };
  await t.rejects(fleet.updateWeights({ folder: one, label: 'default' }), inUse);
  await fleet.updateWeights({ folder: one, label: 'a' });
  await t.rejects(fleet.updateWeights({ folder: two, label: 'a', abort: true }), inUse);
  t.same([readdirSync(checkpointDir).length, callsOf(workers[0], 'stageWeights').length], [1, 1]);
  t.same(callsOf(workers[0], 'abort'), []);
  await fleet.updateWeights({ folder: two, label: 'b' });
  t.equal(await fleet.updateWeights({ folder: three, label: 'a' }), 'a');
});

for (const other of [{ startingWeights: 'b' }, { precision: 'int8' }]) {
  t.test(`a worker with ${JSON.stringify(other)} takes over only under a new label, on any gateway`, async (t) => {
    const describe = { startingWeights: 'a', precision: 'float32' };
    const script = ({ send }) => send({ tokenIds: [0] });
    const { pool, gateway, workers, store } = await cluster(t, { options: [{ describe, script }] });
    const begun = runJob(pool);
    await until(() => begun.outputs[0].length > 0);
    workers[0].close();
    const heir = await mockWorker(t, { describe: { ...describe, ...other } });
    const restarted = await gateway([]);
    await until(() => restarted.pool.roster.informed);
    for (const each of [pool, restarted.pool]) {
      each.setWorkers([heir.address]);
      await until(() => /a new label/.test(each.roster.members.get(heir.address).problem));
    }
    t.same(heir.submissions, []);

    await restarted.fleet.relabel('next', false);
    await until(() => pool.ready && restarted.pool.ready);
    t.same([(await begun.done).outputs, versions([heir])], [[counted(4)], ['next']]);
    t.match(JSON.parse(await store.getRegister('pool')), { ...other, label: 'next' });
  });
}

t.test('a gateway that has met other weights first gives way to the store, and ends what it began', async (t) => {
  const { store } = await cluster(t, { options: [{ describe: { startingWeights: 'a' } }] });
  const script = ({ send }) => send({ tokenIds: [0] });
  const { pool, logger } = await startPool(t, [await mockWorker(t, { describe: { startingWeights: 'b' }, script })]);
  const begun = runJob(pool);
  await until(() => begun.outputs[0].length > 0);
  const fleet = new Fleet({}, { pool, store, logger, registry: new Registry() });
  t.teardown(() => fleet.close());
  t.match((await begun.done).error, { status: 503, message: /other weights/ });
  t.notOk(pool.ready);
});

t.test('an automatic label never repeats one from a renaming, or from another gateway', async (t) => {
  const { fleet, gateway } = await cluster(t);
  for (const label of ['9007199254740992', 'x']) await fleet.relabel(label, false);
  t.equal(await (await gateway()).fleet.updateWeights({ folder: one }), '9007199254740993');
});

t.test('a checkpoint that one worker refuses is committed nowhere', async (t) => {
  const stage = () => failWith(grpc.INVALID_ARGUMENT, 'lm_head.weight is missing.');
  const { fleet, workers, checkpointDir } = await cluster(t, { options: [{}, { stage }] });
  await t.rejects(fleet.updateWeights({ folder: one, abort: true }), {
    status: 400,
    message: /lm_head.weight is missing/,
  });
  t.same(
    [versions(workers), readdirSync(checkpointDir), callsOf(workers[0], 'abort')],
    [['default', 'default'], [], []],
  );
});

t.test("a worker's complaint names the user's folder, unless it is about the copy", async (t) => {
  let complaint;
  const stage = (digest) => failWith(grpc.INVALID_ARGUMENT, complaint.replace('COPY', `/mnt/kept/${digest}`));
  const { fleet } = await cluster(t, { options: [{ stage }] });
  complaint = 'COPY/model.safetensors is truncated.';
  await t.rejects(fleet.updateWeights({ folder: one }), { message: `: ${one}/model.safetensors is truncated.` });
  complaint = 'COPY does not exist. Gateways and workers must share one --checkpoint-dir.';
  await t.rejects(fleet.updateWeights({ folder: one }), { message: /\/mnt\/kept\/\w{64} does not exist/ });
});

t.test('an update outlives a worker, but needs one', async (t) => {
  const { fleet, workers } = await cluster(t, { options: [{ stage: () => workers[0].close() }, {}] });
  t.equal(await fleet.updateWeights({ folder: one }), '1');
  workers[1].close();
  await t.rejects(fleet.updateWeights({ folder: two }), { status: 503 });
});

t.test('a worker that joins gets no traffic until it has caught up', async (t) => {
  const { fleet, pool } = await cluster(t);
  const folder = tinyCheckpoint({ seed: 4, folder: join(root, 'deleted') });
  await fleet.updateWeights({ folder });
  rmSync(folder, { recursive: true });
  const loading = gate();
  const joiner = await mockWorker(t, { apply: loading.wait });
  pool.setWorkers([joiner.address]);
  const job = runJob(pool);
  await until(() => callsOf(joiner, 'applyState').length > 0);
  t.same([pool.ready, joiner.submissions], [false, []]);
  loading.open();
  t.same([(await job.done).outputs, versions([joiner])], [[counted(4)], ['1']]);
});

t.test('a worker that cannot switch loses its sequences, and is tried again', async (t) => {
  let broken = true;
  const apply = () => broken && failWith(grpc.INTERNAL, 'out of memory');
  const script = (turn) => broken || counting(turn);
  const { fleet, pool, workers } = await cluster(t, { options: [{ apply, script }] });
  const job = runJob(pool);
  await until(() => job.acceptances);
  await t.rejects(fleet.updateWeights({ folder: one }), { status: 503, message: /committed.*out of memory/ });
  await until(() => workers[0].status().running === 0);
  broken = false;
  t.same([(await job.done).outputs, versions(workers)], [[counted(4)], ['1']]);
});

t.test('the pool is not ready while its only worker fails to switch', async (t) => {
  let broken = true;
  const apply = () => broken && failWith(grpc.INTERNAL, 'out of memory');
  const { fleet, pool, workers } = await cluster(t, { options: [{ apply }] });
  await t.rejects(fleet.updateWeights({ folder: one }), { status: 503 });
  await until(() => callsOf(workers[0], 'applyState').length > 1);
  t.notOk(pool.ready);
  broken = false;
  await until(() => pool.ready);
  t.same(versions(workers), ['1']);
});

t.test('a worker that is stuck catching up holds up no control call', async (t) => {
  const { fleet, pool, workers } = await cluster(t);
  await fleet.updateWeights({ folder: one });
  const stuck = await mockWorker(t, { stage: gate().wait, apply: gate().wait });
  pool.setWorkers([...workers, stuck].map(({ address }) => address));
  await until(() => callsOf(stuck, 'applyState').length > 0);
  await fleet.setPause(PAUSE_MODE_KEEP);
  for (const _repeat of [1, 2]) t.equal(await fleet.updateWeights({ folder: two }), '2');
  await fleet.setPause(PAUSE_MODE_UNSPECIFIED);
  t.same(versions([...workers, stuck]), ['2', '2', 'default']);
});

t.test('a serving worker that gets stuck loading is left behind, and its sequences move', async (t) => {
  const options = [{ stage: gate().wait, apply: gate().wait, script: () => {} }, {}];
  const { gateway, workers } = await cluster(t, { options, controlTimeout: 1 });
  const { fleet, pool } = await gateway([workers[0]]);
  const job = runJob(pool);
  await until(() => job.acceptances);
  await t.rejects(fleet.updateWeights({ folder: one }), { status: 504, message: /--control-timeout/ });
  t.equal(pool.roster.state.epoch, 0);

  pool.setWorkers(workers.map(({ address }) => address));
  await until(() => pool.roster.workers().length === 2);
  t.equal(await fleet.updateWeights({ folder: one }), '1');
  t.same([(await job.done).outputs, versions(workers)], [[counted(4)], ['default', '1']]);
});

t.test('a pause in wait mode may outlast the control timeout', async (t) => {
  const finishing = gate();
  const apply = (state) => {
    workers[0].report({ state });
    return finishing.wait();
  };
  const { fleet, pool, workers } = await cluster(t, { options: [{ apply, script: () => {} }], controlTimeout: 1 });
  const job = runJob(pool);
  await until(() => job.acceptances);
  let paused = false;
  const pausing = fleet.setPause(PAUSE_MODE_WAIT).then(() => (paused = true));
  await until(() => callsOf(workers[0], 'applyState').length > 1);
  t.same([paused, workers[0].status().running, workers[0].submissions.length], [false, 1, 1]);
  finishing.open();
  await pausing;
});

t.test('a pause in wait mode follows a sequence whose worker is lost', async (t) => {
  const dying = { script: ({ send }) => send({ tokenIds: [0] }), apply: gate().wait };
  const finishing = gate();
  const heir = {
    script: (turn) => finishing.wait().then(() => counting(turn)),
    apply: () => until(() => workers[1].status().running === 0),
  };
  const { gateway, workers } = await cluster(t, { options: [dying, heir] });
  const [{ pool }, { fleet }] = [await gateway([workers[0]]), await gateway()];
  const job = runJob(pool);
  await until(() => job.outputs[0].length > 0);
  pool.setWorkers(workers.map(({ address }) => address));
  const pausing = fleet.setPause(PAUSE_MODE_WAIT).then(() => workers[1].status().running);
  await until(() => pool.roster.workers().length === 2 && workers[1].status().state.pause);
  workers[0].close();
  await until(() => workers[1].submissions.length > 0);
  workers[1].calls.length = 0;
  await Promise.race([pausing, until(() => callsOf(workers[1], 'applyState').length > 0)]);
  finishing.open();
  t.same([await pausing, (await job.done).outputs], [0, [counted(4)]]);
});

t.test('of two updates at once one wins, unless they are the same', async (t) => {
  let staging;
  const { fleet, gateway, workers } = await cluster(t, { options: [{ stage: () => staging.wait() }, {}] });
  const other = await gateway();
  const race = async (...folders) => {
    staging = gate();
    workers[0].calls.length = 0;
    const calls = [fleet, other.fleet].map((each, index) => each.updateWeights({ folder: folders[index] }));
    await until(() => callsOf(workers[0], 'stageWeights').length === 2);
    staging.open();
    return (await Promise.allSettled(calls)).map(({ value, reason }) => value ?? reason.status).sort();
  };
  t.strictSame(await race(one, two), ['1', 409]);
  t.strictSame(await race(three, three), ['2', '2']);
  t.same(versions(workers), ['2', '2']);
});

t.test('a pause during an update costs neither', async (t) => {
  const staging = gate();
  const { fleet, gateway, workers } = await cluster(t, { options: [{ stage: staging.wait }] });
  const update = fleet.updateWeights({ folder: one });
  await until(() => callsOf(workers[0], 'stageWeights').length > 0);
  await (await gateway()).fleet.setPause(PAUSE_MODE_KEEP);
  staging.open();
  await update;
  t.match(workers[0].status().state, { epoch: 2, weightVersion: '1', pause: PAUSE_MODE_KEEP });
});

t.test('any gateway finishes a change that reached only the store', async (t) => {
  const { fleet, gateway, workers } = await cluster(t);
  const alone = await gateway([]);
  await t.rejects(alone.fleet.relabel('blind', false), { status: 503, message: /state is unknown/ });
  await fleet.relabel('first', false);
  await alone.fleet.relabel('orphan', false);
  await until(() => versions(workers).every((version) => version === 'orphan'));
  t.equal((await fleet.survey()).state.weightVersion, 'orphan');
});

t.test('a state in an unknown format is left alone', async (t) => {
  const { fleet, store } = await cluster(t);
  await store.swapRegister('fleet', undefined, '{"format":2}');
  await t.rejects(fleet.setPause(PAUSE_MODE_KEEP), { message: /format that this gateway does not know/ });
  t.equal(await store.getRegister('fleet'), '{"format":2}');
});

t.test("abort reaches another gateway's sequences by their whole ID, and held ones", async (t) => {
  const { fleet, gateway } = await cluster(t);
  const [other, empty] = [await gateway(), await gateway([])];
  const [short, long] = ['a1', 'a10'].map((requestId) => runJob(other.pool, { requestId, n: 2, maxTokens: 1e6 }));
  const held = runJob(empty.pool);
  await until(() => short.acceptances && long.acceptances);
  t.same([await fleet.abort(['a1']), await fleet.abort(['a1'])], [2, 0]);
  await short.done;
  t.notOk(long.choices[0].over);
  await fleet.setPause(PAUSE_MODE_ABORT);
  for (const job of [short, long, held]) {
    t.equal((await job.done).choices[0].last.finishReason, v1.FinishReason.FINISH_REASON_ABORT);
  }
});

t.test('without Redis control is refused, and an emptied Redis rolls nothing back', needsRedis, async (t) => {
  const redis = await startRedis();
  t.teardown(redis.stop);
  const { fleet, pool, gateway, workers, store } = await cluster(t, { redis: redis.url });
  await fleet.updateWeights({ folder: one, label: '7' });
  await redis.stop();
  await t.rejects(fleet.updateWeights({ folder: two }), { status: 503 });
  await t.rejects(fleet.setPause(PAUSE_MODE_KEEP), { status: 503 });
  t.same([(await runJob(pool).done).outputs, (await fleet.survey()).state.weightVersion], [[counted(4)], '7']);

  fleet.close();
  await redis.restart();
  const fresh = await gateway();
  await until(async () => JSON.parse(await store.getRegister('fleet')).weightVersion === '7');
  await fresh.fleet.setPause(PAUSE_MODE_UNSPECIFIED);
  t.equal(await fresh.fleet.updateWeights({ folder: two }), '8');
  t.same(versions(workers), ['8', '8']);
});

t.test("a worker's limit on gRPC streams holds up neither sequences nor control calls", async (t) => {
  const options = [{ serverOptions: { 'grpc.max_concurrent_streams': 4 }, script: () => {} }];
  const { fleet, pool, workers } = await cluster(t, { options });
  for (let count = 0; count < 50; count++) runJob(pool);
  await until(() => workers[0].status().running === 50);
  t.equal(await fleet.abort('all'), 50);
});
