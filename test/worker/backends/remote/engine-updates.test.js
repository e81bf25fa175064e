// Updates, pauses and sleep through outside engines. A mock's logprobs depend on the weights that it really has.
import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as delay } from 'node:timers/promises';
import t from 'tap';
import { base, checkpoint, engineFleet, root } from '../../../support/engine-fleet.js';
import { mockEngine } from '../../../support/mock-engine.js';
import { logprobUnder, weightsOf } from '../../../support/mock-engine-weights.js';
import { until } from '../../../support/processes.js';
import { tinyAdapter } from '../../../support/tiny-adapter.js';
import { unitNoise } from '../../../support/tiny-checkpoint.js';

const IDS = [13, 14, 15, 16, 17, 18];
/** A plain sequence, and two that only the engine's own pause can keep. */
const KINDS = [{}, { regex: 'a+' }, { presence_penalty: 1 }];
const NORM = 'model.norm.weight';
const editing = (name, edit) => checkpoint({ edit: (tensor) => (tensor.name === name ? edit(tensor) : tensor) });
const soon = (condition) => until(condition, { interval: 2 });
const labels = (before, after) => [before, before, after, after, after, after];

async function beginAll(fleet, fields) {
  const rollouts = [];
  for (const kind of KINDS) rollouts.push(await fleet.begun({ ...kind, ...fields }));
  return rollouts;
}

/** Lets the rollouts finish. Each must have these labels, and the logprobs of the weights that they name. */
async function expectTrue(t, fleet, rollouts, versions) {
  for (const engine of fleet.engines) engine.holdAt = Infinity;
  for (const result of await Promise.all(rollouts.map(({ done }) => done))) {
    t.same(result, { ids: IDS, versions, logprobs: fleet.rescored({ ids: IDS, versions }), finish: 'length' });
  }
  t.same(
    fleet.engines.flatMap(({ abuses }) => abuses),
    [],
  );
}

const expectServing = (t, fleet, version) => expectTrue(t, fleet, [fleet.rollout()], labels(version, version));

/** Holds the engine's next load back. Resolves, once that load has begun, to a function that lets it go on. */
function holdLoad(engine) {
  return new Promise((begun) => {
    engine.beforeLoad = () => {
      engine.beforeLoad = undefined;
      return new Promise(begun);
    };
  });
}

for (const format of ['vllm', 'incremental sglang']) {
  t.test(`${format}: one worker`, async (t) => {
    const fleet = await engineFleet(t, [format], { mock: { apiKey: 'key', adminKey: 'admin' } });
    const [engine] = fleet.engines;

    await t.test('a bad checkpoint leaves the old weights, and the requests that run on them', async (t) => {
      const rollouts = await beginAll(fleet);
      const nan = (tensor) => ({ ...tensor, values: tensor.values.fill(Number.NaN, -1) });
      for (const [folder, message, faults = []] of [
        [editing(NORM, (tensor) => ({ ...tensor, name: 'other' })), `lacks the tensor ${NORM}`],
        [editing('lm_head.weight', (tensor) => ({ ...tensor, shape: tensor.shape.toReversed() })), 'has shape'],
        [editing(NORM, (tensor) => ({ ...tensor, name: `_orig_mod.${NORM}` })), 'Save the unwrapped model'],
        [checkpoint({ config: { rope_theta: 5 } }), 'has rope_theta 5'],
        [editing('lm_head.weight', nan), 'non-finite'],
        [checkpoint(), 'failed halfway', ['halfway']],
        [checkpoint(), 'failed reported', ['reported']],
      ]) {
        engine.loadFaults = faults;
        t.match(await fleet.update('bad', folder), { status: 400, text: message });
        t.same([engine.weights, engine.label], [0, 'default']);
      }
      t.same(readdirSync(fleet.checkpointDir), []);
      await expectTrue(t, fleet, rollouts, labels('default', 'default'));
    });

    await t.test('an update meets running requests, and no prefix of the old weights is used', async (t) => {
      const rollouts = await beginAll(fleet);
      t.equal((await fleet.update('1')).status, 200);
      t.equal(engine.label, '1');
      await expectTrue(t, fleet, rollouts, labels('default', '1'));
      await expectServing(t, fleet, '1');
    });

    let version = '1';
    for (const [stop, goOn] of [
      ['/pause?mode=keep&clear_cache=false', '/resume'],
      ['/pause?mode=keep', '/resume'],
      ['/pause?mode=recompute', '/resume'],
      ['/sleep', '/wake_up'],
    ]) {
      await t.test(`${stop}, alone and with an update`, async (t) => {
        for (const next of [version, `${version}+`]) {
          const rollouts = await beginAll(fleet);
          await fleet.ok(stop, {});
          engine.holdAt = Infinity;
          t.equal((await fleet.update('bad', checkpoint({ config: { rope_theta: 5 } }))).status, 400);
          if (next !== version) t.equal((await fleet.update(next)).status, 200);
          await delay(20);
          t.same([...rollouts.map(({ tokens }) => tokens()), engine.asleep.size > 0], [2, 2, 2, stop === '/sleep']);
          await fleet.ok(goOn, {});
          await expectTrue(t, fleet, rollouts, labels(version, next));
          version = next;
        }
      });
    }

    await t.test('the pauses that end requests, or wait for them', async (t) => {
      const aborted = await beginAll(fleet);
      await fleet.ok('/pause?mode=abort', {});
      for (const { done } of aborted) t.match(await done, { ids: { length: 2 }, finish: 'abort' });
      await fleet.ok('/resume', {});
      const rollouts = await beginAll(fleet);
      const paused = fleet.ok('/pause?mode=wait', {});
      await expectTrue(t, fleet, rollouts, labels(version, version));
      await paused;
      await fleet.ok('/resume', {});
    });

    await t.test('a new label reaches the engine, and running requests can be recomputed', async (t) => {
      const rollouts = await beginAll(fleet);
      await fleet.ok('/update_weight_version', { new_version: 'renamed', abort_all_requests: false });
      engine.busyFlushes = 1;
      await fleet.ok('/reset_prefix_cache?reset_running_requests=true', {});
      t.equal([...engine.running].filter(({ context }) => context === undefined).length, 2);
      engine.holdAt = Infinity;
      for (const { done } of rollouts) t.same((await done).versions, labels(version, 'renamed'));
      t.equal(engine.label, 'renamed');
    });

    await t.test('a wake that fails leaves the pool asleep, and an adapter waits for the wake', async (t) => {
      await fleet.ok('/sleep', {});
      await fleet.ok('/load_lora_adapter', { lora_name: 'a', lora_path: adapter(1) });
      t.equal((await fleet.update('woken')).status, 200);
      for (const fault of [{ wakeProblem: 'out of memory' }, { wakeProblem: undefined, loadFaults: ['halfway'] }]) {
        Object.assign(engine, fault);
        t.match(await fleet.call('/wake_up', {}), { status: 503, text: /still asleep.*(out of memory|halfway)/ });
        t.equal(engine.asleep.size, 2);
      }
      await fleet.ok('/wake_up', {});
      await expectServing(t, fleet, 'woken');
      t.match(await fleet.rollout({ model: 'a' }).done, { ids: IDS });
    });

    await t.test('a request that cannot be interrupted finishes under the adapter that it began with', async (t) => {
      const rollouts = await beginAll(fleet, { model: 'a' });
      const [old] = engine.adapters;
      await fleet.ok('/load_lora_adapter', { lora_name: 'a', lora_path: adapter(2) });
      t.ok(engine.adapters.has(old));
      t.equal((await fleet.workers[0].client.getStatus()).status.heldAdapters.length, 2);
      engine.holdAt = Infinity;
      const versions = await Promise.all(rollouts.map(async ({ done }) => (await done).versions));
      t.same(versions, [labels('1', '2'), labels('1', '1'), labels('1', '1')]);
      await soon(() => !engine.adapters.has(old));
    });

    await t.test('a stage scores given tokens, and is undone if no commit comes', async (t) => {
      const [{ client }] = fleet.workers;
      const serving = engine.weights;
      const folder = checkpoint({ folder: join(fleet.checkpointDir, 'aa') });
      const rollout = await fleet.begun();
      const { logprobs } = await client.stageWeights({ checkpointDigest: 'aa', scoreIds: [5, 6, 7] });
      t.same(
        logprobs,
        [6, 7].map((id) => logprobUnder(weightsOf(folder, base), id)),
      );
      await client.leaseStage({ checkpointDigest: 'aa', ms: 1 });
      await expectTrue(t, fleet, [rollout], labels('woken', 'woken'));
      const [{ digest }] = fleet.gateway.pool.roster.state.adapters;
      t.same((await client.stageAdapter({ digest, scoreIds: [5, 6] })).logprobs, [logprobUnder(serving, 6)]);
    });
  });

  t.test(`${format}: an engine gets no traffic until it has the fleet's weights`, async (t) => {
    const fleet = await engineFleet(t, [format], { watchMs: 50 });
    const [engine] = fleet.engines;
    const other = checkpoint();

    for (const version of ['default', '1']) {
      if (version !== 'default') await fleet.update(version);
      await t.test(`changed behind our back, at version ${version}`, async (t) => {
        const rollouts = await beginAll(fleet);
        const held = holdLoad(engine);
        engine.overwrite(other);
        const goOn = await held;
        await soon(() => fleet.conditionOf(fleet.workers[0]) === 'behind');
        const waiting = fleet.rollout();
        goOn();
        await soon(() => fleet.conditionOf(fleet.workers[0]) === 'serving');
        await expectTrue(t, fleet, [...rollouts, waiting], labels(version, version));
      });
    }

    await t.test('restarted, under a request or between two', async (t) => {
      const rollout = await fleet.begun();
      engine.restart();
      await expectTrue(t, fleet, [rollout], labels('1', '1'));
      engine.restart();
      await expectServing(t, fleet, '1');
    });

    await t.test('updated by hand during a pause, and then given a label', async (t) => {
      await fleet.ok('/pause', {});
      engine.overwrite(other);
      t.equal((await fleet.call('/update_weight_version', { new_version: '2' })).status, 409);
      await fleet.ok('/resume', {});
      await expectServing(t, fleet, '1');
    });

    await t.test('left asleep on staged weights by a worker that died', async (t) => {
      await fleet.workers[0].stop();
      engine.overwrite(other);
      Object.assign(engine, { label: 'staged', paused: 'retract', asleep: new Set(['weights', 'kv_cache']) });
      await fleet.join(format, engine);
      await expectServing(t, fleet, '1');
    });

    await t.test('joined late, and passes over a tensor at first', async (t) => {
      const late = Object.assign(await mockEngine(t, format, base), { skipped: NORM });
      const worker = await fleet.join(format, late);
      await soon(() => late.loads.length > 1);
      t.equal(fleet.conditionOf(worker), 'behind');
      late.skipped = undefined;
      await soon(() => fleet.conditionOf(worker) === 'serving');
      t.same([late.weights, late.label, late.requests], [engine.weights, '1', []]);
    });
  });
}

function adapter(seed) {
  return tinyAdapter(base, { seed, folder: join(root, `adapter-${seed}`) }).folder;
}

t.test('two workers', async (t) => {
  const fleet = await engineFleet(t, ['vllm', 'sglang']);
  const firstToLoad = () => Promise.race(fleet.engines.map(async (engine) => [engine, await holdLoad(engine)]));
  const other = (engine) => fleet.engines.find((each) => each !== engine);

  await t.test('an engine that started with other weights is refused', async (t) => {
    const worker = await fleet.join('vllm', await mockEngine(t, 'vllm', base, { model: checkpoint() }));
    await soon(() => /started with other weights/.test(fleet.problemOf(worker)));
    fleet.engines.pop();
    await fleet.workers.pop().stop();
    t.equal(fleet.conditionOf(worker), 'down');
  });

  await t.test('one goes first while the other serves, and a refusal there touches no other', async (t) => {
    const loading = firstToLoad();
    const update = fleet.update('bad');
    const [first, goOn] = await loading;
    for (let count = 0; count < 3; count++) await expectServing(t, fleet, 'default');
    other(first).beforeLoad = undefined;
    first.loadFaults = ['halfway'];
    goOn();
    t.same([(await update).status, first.requests, other(first).loads], [400, [], []]);
  });

  /** Starts an update, and holds it at the second engine's load. The first has a grammar running, and samples on. */
  async function halfUpdated(version) {
    const rollouts = [];
    for (const salt of ['a', 'b', 'c', 'd', 'e', 'f', 'g', 'h']) {
      if (fleet.engines.every(({ open }) => open > 0)) break;
      rollouts.push(await fleet.begun({ regex: 'a+', prompt: [salt.charCodeAt(0), 11, 12] }));
    }
    const loading = firstToLoad();
    const update = fleet.update(version);
    const [first, goOn] = await loading;
    const second = holdLoad(other(first));
    const count = first.open;
    first.holdAt = Infinity;
    goOn();
    const finish = await second;
    await soon(() => first.open === 0);
    return { rollouts, update, count, second: other(first), finish };
  }

  await t.test('what the first samples is held back until the commit', async (t) => {
    const { rollouts, update, finish } = await halfUpdated('1');
    t.ok(rollouts.every(({ tokens }) => tokens() === 2));
    finish();
    t.equal((await update).status, 200);
    await expectTrue(t, fleet, rollouts, labels('default', '1'));
  });

  await t.test('and is dropped if the second comes to other logprobs', async (t) => {
    const { rollouts, update, count, second, finish } = await halfUpdated('bad');
    second.skipped = NORM;
    finish();
    t.match(await update, { status: 500, text: "differ from the first worker's" });
    second.skipped = undefined;
    second.holdAt = Infinity;
    const results = await Promise.all(rollouts.map(({ done }) => done));
    t.ok(results.filter(({ error }) => /cannot continue one with grammar/.test(error?.message)).length >= count);
    for (const { versions = labels('1', '1') } of results) t.same(versions, labels('1', '1'));
    t.same(fleet.engines[0].weights, fleet.engines[1].weights);
    await expectServing(t, fleet, '1');
  });

  await t.test('a checkpoint that kills the first engine is not given to the next', async (t) => {
    const loading = firstToLoad();
    const update = fleet.update('bad');
    const [first] = await loading;
    const loads = other(first).loads.length;
    first.stop();
    t.match(await update, { status: 500, text: 'lost while it loaded' });
    t.equal(other(first).loads.length, loads);
    await expectServing(t, fleet, '1');
  });
});

t.test("sequences move off an engine that cannot get the fleet's weights back", async (t) => {
  const fleet = await engineFleet(t, ['vllm', 'vllm'], { watchMs: 50 });
  const rollout = await fleet.begun();
  const engine = fleet.engines.find(({ open }) => open > 0);
  const held = holdLoad(engine);
  engine.overwrite(checkpoint());
  await held;
  await expectTrue(t, fleet, [rollout], labels('default', 'default'));
});

t.test('a probe that waits in a full engine has room made for it', async (t) => {
  const fleet = await engineFleet(t, ['vllm']);
  const [{ engine, backend }] = fleet.workers;
  const rollouts = await beginAll(fleet);
  const { control } = backend.parts;
  const { score } = control;
  control.score = (ids) => soon(() => engine.requests.length > KINDS.length).then(() => score(ids));
  const now = performance.now();
  for (const later of [0, 5_000]) await backend.inPlace.watch.look(now + later);
  t.equal(engine.requests.length, KINDS.length);
  await backend.inPlace.watch.look(now + 10_001);
  await expectTrue(t, fleet, rollouts, labels('default', 'default'));
  t.match(engine.requests.slice(KINDS.length), [{ token_ids: [10, 11, 12, 13, 14] }]);
});

t.test("tokens that the engine itself says are another version's end their request with an error", async (t) => {
  const fleet = await engineFleet(t, ['vllm']);
  const [engine] = fleet.engines;
  const rollout = await fleet.begun();
  engine.overwrite(checkpoint());
  Object.assign(engine, { label: 'theirs', holdAt: Infinity });
  t.match((await rollout.done).error, { message: 'under the version "theirs"' });
  await expectServing(t, fleet, 'default');
});

t.test("bfloat16's noise, and one probe that is far off, raise no alarm", async (t) => {
  const fleet = await engineFleet(t, ['vllm', 'sglang'], { mock: { dtype: 'bfloat16' }, watchMs: 5 });
  const noise = unitNoise(1);
  let scores = 0;
  for (const engine of fleet.engines) engine.noise = () => 0.05 * noise();
  await fleet.update('1');
  fleet.engines[0].noise = () => (scores++ < 63 ? 1 : 0.05 * noise());
  await soon(() => scores > 63 * 10);
  await expectServing(t, fleet, '1');
  t.same(
    fleet.engines.map(({ loads }) => loads.length),
    [1, 1],
  );
});

t.test(
  'an SGLang that loses its weights in its sleep gets them back, and one that frees nothing cannot sleep',
  async (t) => {
    const fleet = await engineFleet(t, ['sglang'], { mock: { serverInfo: { enable_memory_saver: true } } });
    const rollouts = await beginAll(fleet);
    await fleet.ok('/sleep', {});
    fleet.engines[0].holdAt = Infinity;
    await fleet.ok('/wake_up', {});
    await expectTrue(t, fleet, rollouts, labels('default', 'default'));
    const unable = await engineFleet(t, ['sglang'], { mock: { serverInfo: { device: 'cuda' } } });
    t.match(await unable.call('/sleep', {}), { status: 501, text: '--enable-memory-saver' });
  },
);
