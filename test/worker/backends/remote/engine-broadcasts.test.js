// Broadcasts over a simulated wire, with all that can go wrong. test/interop has trainers' clients and a real group.
import t from 'tap';
import { base, checkpoint, engineFleet } from '../../../support/engine-fleet.js';
import { logprobUnder, readTensors, weightsOf } from '../../../support/mock-engine-weights.js';
import { until } from '../../../support/processes.js';

const RANKS = 2;
const soon = (condition) => until(condition, { interval: 5 });

/** The calls of each kind of trainer. `begin` and `end` take the label. */
const address = { master_address: '127.0.0.1', master_port: 1 };
const TRAINERS = {
  vllm: {
    join: (ranks) => ['/init_weight_transfer_engine', { init_info: { ...address, ...ranks, packed: true } }],
    begin: ['/start_weight_update', {}],
    send: ({ dtypes, ...rest }) => ['/update_weights', { update_info: { ...rest, dtype_names: dtypes } }],
    end: (weight_version) => ['/finish_weight_update', { weight_version }],
  },
  sglang: {
    join: (ranks) => ['/init_weights_update_group', { ...address, ...ranks, group_name: 'g', backend: 'nccl' }],
    begin: ['/begin_weight_update', { selector: 'all' }],
    send: (tensors, weight_version) => [
      '/update_weights_from_distributed',
      { ...tensors, group_name: 'g', weight_version },
    ],
    end: () => ['/end_weight_update', {}],
  },
};
TRAINERS.slime = { ...TRAINERS.sglang, begin: ['/pause_generation', {}], end: () => ['/continue_generation', {}] };
const rpc = (method, kwargs) => ['/collective_rpc', { method, kwargs }];
TRAINERS.skyrl = {
  join: TRAINERS.vllm.join,
  begin: rpc('skyrl_start_weight_update', { is_checkpoint_format: true }),
  send: (tensors) => rpc('update_weights_nccl', TRAINERS.vllm.send(tensors)[1]),
  end: () => rpc('skyrl_finish_weight_update'),
};

/** A pool of two engines behind two gateways, which take the trainer's calls in turn. */
async function training(t, kind, { mock, ...options } = {}) {
  const format = kind === 'vllm' || kind === 'skyrl' ? 'vllm' : 'incremental sglang';
  const fleet = await engineFleet(t, [format, format], { mock: { ranks: RANKS, ...mock }, ...options });
  const gateways = [fleet, await fleet.addGateway()];
  const trainer = TRAINERS[kind];
  let turn = 0;
  let sending;
  let waiting = [];
  let size;
  const call = ([path, body]) => gateways[turn++ % 2].call(path, body);

  /** As NCCL does, it holds each engine until all are there. */
  const collective = () =>
    new Promise((resolve, reject) => {
      waiting.push({ resolve, reject });
      if (waiting.length * RANKS === size) for (const each of waiting.splice(0)) each.resolve();
    });
  const wire = { join: collective, receive: () => collective().then(() => new Map(sending)) };

  const run = {
    ...fleet,
    async addEngine() {
      await fleet.join(format);
      gateways[1].pool.setWorkers(fleet.workers.map(({ address }) => address));
      await soon(() => [fleet.gateway, gateways[1]].every(({ pool }) => pool.roster.workers().length === 3));
    },
    begin: () => call(trainer.begin),
    end: (label) => call(trainer.end(label)),
    async joinGroup(extra = 0) {
      for (const engine of fleet.engines) engine.wire = wire;
      size = (await fleet.ok('/get_world_size')).world_size;
      return call(trainer.join({ rank_offset: 1, world_size: size + 1 + extra }));
    },
    /** Sends the first or the second half of a checkpoint. */
    send(folder, half, label) {
      sending = [...readTensors(folder)].filter((_, index) => index % 2 === half);
      const shapes = sending.map(([, { shape }]) => shape.split(',').map(Number));
      const tensors = { names: sending.map(([name]) => name), dtypes: sending.map(() => 'float32'), shapes };
      return call(trainer.send(tensors, label));
    },
    /** `label` is the one that the update should get, which the trainer gives if `named`. */
    async broadcast(label, { named = true, folder = checkpoint() } = {}) {
      fleet.folders[label] = folder;
      const given = named ? label : undefined;
      for (const step of [run.begin, () => run.send(folder, 0, given), () => run.send(folder, 1, given)]) {
        const reply = await step();
        if (reply.status !== 200) return reply;
      }
      return run.end(given);
    },
    timeOut() {
      for (const { reject } of waiting) reject(new Error('The collective timed out.'));
      waiting = [];
    },
    conditions: () => fleet.workers.map(fleet.conditionOf),
    becomes: (...conditions) => soon(() => `${run.conditions()}` === `${conditions}`),
    async expectServing(t, label) {
      const rollout = await fleet.rollout().done;
      t.same(new Set(rollout.versions), new Set([label]));
      t.same(rollout.logprobs, fleet.rescored(rollout));
      t.same(
        fleet.engines.flatMap(({ abuses }) => abuses),
        [],
      );
    },
  };
  return run;
}

const failed = (message) => ({ status: 409, body: { error: { code: 'broadcast_failed', message } } });

for (const kind of ['vllm', 'skyrl', 'sglang']) {
  t.test(`${kind}: with no pause and no label, every token is of whole weights and says which`, async (t) => {
    const run = await training(t, kind);
    t.equal((await run.joinGroup()).status, 200);
    const joins = run.engines.map(({ calls }) => calls.at(-1).body).map((body) => body.init_info ?? body);
    t.same(joins.map(({ rank_offset }) => rank_offset).sort(), [1, 3]);
    t.match(joins, Array(2).fill({ ...address, world_size: 5 }));

    const running = [await run.begun(), await run.begun({ presence_penalty: 0.5 })];
    const folder = checkpoint();
    run.folders[1] = folder;
    await run.begin();
    await run.send(folder, 0);
    for (const engine of run.engines) engine.holdAt = Infinity;
    const arriving = run.rollout();
    await run.send(folder, 1);
    t.match(await run.end(), { status: 200, body: { weight_version: '1' } });
    t.match(await run.end(), { status: 200, body: { weight_version: '1' } }, 'the end is safe to repeat');

    for (const rollout of await Promise.all(running.map(({ done }) => done))) {
      t.same(rollout.versions, ['default', 'default', '1', '1', '1', '1']);
      t.same(rollout.logprobs, run.rescored(rollout));
    }
    t.same((await arriving.done).versions, Array(6).fill('1'));
    for (const engine of run.engines) t.match(engine, { weights: weightsOf(folder, base), label: '1' });
    await run.expectServing(t, '1');
  });
}

t.test('the pool describes itself as one large engine', async (t) => {
  const { ok: get } = await engineFleet(t, ['vllm', 'vllm'], { mock: { ranks: 4, dtype: 'bfloat16' } });
  t.same(await get('/get_world_size'), { world_size: 8 });
  t.match(await get('/server_info?config_format=json'), {
    tp_size: 8,
    pp_size: 1,
    dp_size: 1,
    vllm_config: { weight_transfer_config: { backend: 'nccl' }, model_config: { dtype: 'torch.bfloat16' } },
  });
});

for (const unpaired of [false, true]) {
  t.test(
    `a pause and a resume stand for the begin and the end, ${unpaired ? 'which this SGLang lacks' : 'which are added'}`,
    async (t) => {
      const run = await training(t, 'slime', { mock: { unpaired } });
      await run.joinGroup();
      t.match(await run.send(checkpoint(), 0), failed(/between a pause and a resume/));
      t.equal((await run.broadcast('7')).status, 200);
      await run.expectServing(t, '7');

      await run.begin();
      await run.send(checkpoint(), 0, '8');
      t.match(await run.end(), failed(/needs all that are trained/), 'a resume commits no half');
      t.match(await run.ok('/get_weight_version'), { weight_version: '7' });
      t.equal((await run.joinGroup()).status, 200, 'a new run takes the same name');
      t.equal((await run.broadcast('8')).status, 200);
      await run.expectServing(t, '8');
    },
  );
}

t.test('a label goes to the open update, and is not given to two sets of weights', async (t) => {
  const run = await training(t, 'sglang');
  await run.joinGroup();
  const folder = checkpoint();
  run.folders.named = folder;
  await run.begin();
  for (const half of [0, 1]) await run.send(folder, half);
  await run.call('/update_weight_version', { new_version: 'named', abort_all_requests: false });
  t.match(await run.ok('/get_weight_version'), { weight_version: 'default' });
  await run.end();
  await run.expectServing(t, 'named');
  t.equal((await run.broadcast('named', { folder })).status, 200, 'the same weights may come again');
  t.match(await run.broadcast('named'), failed(/"named" is serving, with other weights/));
});

t.test('what would wait for ever is refused before any engine is called', async (t) => {
  const run = await training(t, 'vllm');
  t.match(await run.begin(), failed(/No engine is in a group/));
  t.match(await run.joinGroup(1), { status: 400, body: { message: /leaves 5 ranks .* 2 engines have 4/ } });
  t.match(await run.call(...TRAINERS.sglang.join({})), { status: 501, body: { message: /runs vllm/ } });
  t.match(await run.call('/init_weight_transfer_engine', { init_info: { packed: true } }), { status: 501 });
  t.match(await run.call(...rpc('reload_weights')), { status: 501, body: { message: /update_weights_from_disk/ } });
  t.match(await run.call('/start_weight_update', { is_checkpoint_fromat: true }), { status: 400 });
  t.match(await run.send(base, 0), failed(/start_weight_update first/));
  for (const { calls } of run.engines)
    t.same(
      calls.filter(({ path }) => path !== '/get_world_size'),
      [],
    );
  await run.expectServing(t, 'default');
});

t.test('an engine that joins late or restarts waits for a broadcast, or for an update from disk', async (t) => {
  const run = await training(t, 'vllm', { watchMs: 200 });
  await run.joinGroup();
  await run.broadcast('a');
  await run.addEngine();
  await soon(async () => /next broadcast/.test((await run.ok('/workers')).workers[2].problem));
  t.equal((await run.broadcast('b')).status, 200, 'the group goes on without it');
  t.same(run.conditions(), ['serving', 'serving', 'behind']);
  t.equal((await run.call('/update_weight_version', { new_version: 'b' })).status, 200);

  run.engines[0].restart();
  await run.becomes('behind', 'serving', 'behind');
  await run.expectServing(t, 'b');
  t.match(await run.broadcast('c'), failed(/Only 1 of the group's 2 engines.*form its group anew/));
  await run.expectServing(t, 'b');

  await run.joinGroup();
  t.equal((await run.broadcast('c')).status, 200);
  await run.becomes('serving', 'serving', 'serving');
  run.engines[1].restart();
  await run.becomes('serving', 'behind', 'serving');
  t.equal((await run.update('disk')).status, 200);
  await run.becomes('serving', 'serving', 'serving');
  await run.expectServing(t, 'disk');
});

t.test('an engine that refuses to begin costs no weights', async (t) => {
  const run = await training(t, 'vllm');
  await run.joinGroup();
  await run.broadcast('a');
  run.engines[1].refuses = '/start_weight_update';
  t.match(await run.broadcast('b'), failed(/CUDA out of memory/));
  await run.becomes('serving', 'serving');
  await run.expectServing(t, 'a');
  run.engines[1].refuses = undefined;
  t.equal((await run.broadcast('b')).status, 200);
  await run.expectServing(t, 'b');
});

for (const path of ['/init_weight_transfer_engine', '/update_weights']) {
  t.test(`a refusal of ${path} is reported while the other engine still waits`, async (t) => {
    const run = await training(t, 'vllm');
    run.engines[1].refuses = path;
    const joined = await run.joinGroup();
    t.match(joined.status === 200 ? await run.broadcast('a') : joined, failed(/CUDA out of memory.*given up/));
    t.equal((await run.end()).status, 409, "TRL's call to tidy up commits nothing");
    await run.becomes('behind', 'serving');
    t.match((await run.ok('/workers')).workers[0].problem, /still waiting.*Restart it/);
    t.match(await run.joinGroup(), failed(/Restart it/));
    await run.expectServing(t, 'default');

    run.timeOut();
    await run.becomes('serving', 'serving');
    run.engines[1].refuses = undefined;
    await run.joinGroup();
    t.equal((await run.broadcast('a')).status, 200);
    await run.expectServing(t, 'a');
  });
}

t.test('an engine that is lost during a call fails it, and one that is lost after the last does not', async (t) => {
  const run = await training(t, 'sglang');
  await run.addEngine();
  await run.joinGroup();
  const folder = checkpoint();
  run.folders.a = folder;
  await run.begin();
  for (const half of [0, 1]) await run.send(folder, half, 'a');
  await run.workers[2].stop();
  t.equal((await run.end()).status, 200);
  await run.expectServing(t, 'a');

  await run.joinGroup();
  run.engines[1].wire = { receive: async () => new Promise(() => run.engines[1].stop()) };
  t.match(await run.broadcast('b'), failed(/or its engine was lost/));
  t.match(await run.ok('/get_weight_version'), { weight_version: 'a' });
  run.timeOut();
});

t.test('replicas that differ are not committed', async (t) => {
  const run = await training(t, 'vllm');
  await run.joinGroup();
  run.engines[1].skipped = 'model.embed_tokens.weight';
  t.match(await run.broadcast('a'), failed(/differ from another's/));
  await run.expectServing(t, 'default');
  for (const engine of run.engines) t.equal(engine.weights, 0);
});

t.test("the trainer's probe shows a tensor that every engine has skipped", async (t) => {
  const run = await training(t, 'vllm');
  await run.joinGroup();
  const folder = checkpoint();
  const logprobs = [11, 12].map((id) => logprobUnder(weightsOf(folder, base), id));
  const update = async (skipped) => {
    for (const engine of run.engines) engine.skipped = skipped;
    await run.begin();
    for (const half of [0, 1]) await run.send(folder, half);
    return run.call('/finish_weight_update', { probe: { token_ids: [10, 11, 12], logprobs } });
  };
  t.match(await update('model.norm.weight'), { status: 422, body: { error: { code: 'probe_mismatch' } } });
  await run.expectServing(t, 'default');
  t.match(await update(), { status: 200, body: { weight_version: '1' } });
});

t.test('after a trainer has died in an update, the pool goes back to its checkpoint', async (t) => {
  const run = await training(t, 'vllm');
  await run.joinGroup();
  const running = await run.begun();
  const impatient = await run.addGateway({ controlTimeout: 1 });
  await run.begin();
  await run.send(checkpoint(), 0);
  await impatient.call('/update_weight_version', { new_version: 'never' });
  for (const engine of run.engines) engine.holdAt = Infinity;
  const rollout = await running.done;
  t.same(rollout.versions, Array(6).fill('default'));
  t.same(rollout.logprobs, run.rescored(rollout));
  await soon(async () => (await run.send(base, 1)).status === 409);
  t.match(await run.end(), failed(/stood still for 1 s/));
});

t.test('with no checkpoint to go back to, it says so, and lets the next trainer in', async (t) => {
  const run = await training(t, 'vllm');
  await run.joinGroup();
  await run.broadcast('a');
  await run.begin();
  await run.send(checkpoint(), 0);
  t.equal((await run.joinGroup()).status, 200);
  await run.becomes('behind', 'behind');
  t.equal((await run.call('/health')).status, 200, 'trainers wait for this before they send weights');
  const impatient = await run.addGateway({ workerWait: 0 });
  const { body } = await impatient.call('/v1/completions', { prompt: [1], max_tokens: 1 });
  t.match(body.error, { code: 'no_worker', message: /next broadcast/ });

  await run.begin();
  await run.send(checkpoint(), 1);
  t.match(await run.end(), failed(/needs all that are trained/));
  t.equal((await run.broadcast('b')).status, 200);
  await run.expectServing(t, 'b');

  await run.begin();
  await run.send(checkpoint(), 0);
  t.equal((await run.update('disk')).status, 200, 'an update from disk takes over');
  await run.expectServing(t, 'disk');
});

t.test('a pool that sleeps takes a broadcast, as SkyRL sends it', async (t) => {
  const run = await training(t, 'vllm');
  await run.joinGroup();
  await run.call('/sleep?level=2', {});
  await run.call('/wake_up?tags=weights', {});
  t.equal((await run.broadcast('1', { named: false })).status, 200);
  await run.call('/wake_up?tags=kv_cache', {});
  await run.expectServing(t, '1');
});
