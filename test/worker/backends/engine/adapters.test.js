// The expected values are those of checkpoints into which the test has merged each adapter.

import { utimesSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { v1 } from '#proto/contract.js';
import { readModelConfig } from '#worker/architectures/config.js';
import { openSource } from '#worker/ground/checkpoint/source.js';
import { valuesOf } from '#worker/ground/checkpoint/weight.js';
import { readAdapter } from '#worker/model/weights/adapter.js';
import { mergeAdapter } from '#worker/model/weights/adapter-merging.js';
import { openWeights } from '#worker/model/weights/base.js';
import { largestGap, localEngine, orders, tokens } from '../../../support/engine-client.js';
import { tinyAdapter } from '../../../support/tiny-adapter.js';
import { tinyCheckpoint } from '../../../support/tiny-checkpoint.js';

const checkpoint = { architecture: 'qwen2' };
const model = tinyCheckpoint(checkpoint);
const adapters = {
  all: tinyAdapter(model, { seed: 1, rank: 19 }),
  some: tinyAdapter(model, { seed: 2, rank: 1, modules: /(v|up)_proj$/ }),
  late: tinyAdapter(model, { seed: 3, rank: 8, modules: /layers\.1\..*(o|down|k)_proj$/ }),
};
const names = ['', ...Object.keys(adapters)];
const promptIds = tokens(1, 70);
const scoring = { promptIds, scoreFrom: 1, maxTokens: 0 };

const expected = {};
for (const name of names) {
  const judge = await localEngine(adapters[name]?.merged(checkpoint) ?? model);
  expected[name] = (await judge.generate(scoring)).scores;
  await judge.target.close();
}

async function start(t, options, served = { all: 'all', some: 'some', late: 'late' }) {
  const client = await localEngine(model, { adapterLimits: { count: 3, rank: 19 }, ...options });
  t.teardown(() => client.target.close());
  for (const [digest, { folder }] of Object.entries(adapters)) await client.target.stageAdapter(digest, folder);
  client.serve = (digests, state) => {
    const list = Object.entries(digests).map(([name, digest]) => ({ name, digest, version: digest }));
    return client.target.apply(orders({ adapters: list, ...state }));
  };
  await client.serve(served);
  return client;
}

t.test('a probe scores what is staged, and no sequence feels it', async (t) => {
  const client = await start(t, { adapterLimits: { count: 1, rank: 19 } }, { late: 'late' });
  const { target } = client;
  const request = { promptIds, adapter: 'late', maxTokens: 200, seed: 1 };
  const alone = await client.generate(request);
  const expectProbes = async () => {
    await target.stageAdapter('all', adapters.all.folder);
    t.ok(largestGap(await target.score({ kind: 'adapter', digest: 'all' }, promptIds), expected.all) < 1e-4);
    t.strictSame((await target.score({ kind: 'weights', digest: 'next' }, promptIds)).map(Math.fround), expected.some);
    t.strictSame((await target.score({ kind: 'weights', digest: '' }, promptIds)).map(Math.fround), expected['']);
  };
  await target.stage('next', adapters.some.merged(checkpoint));

  const record = client.submit({ ...request, cacheSalt: 'again' });
  await client.until(() => record.tokenIds.length > 0);
  await client.serve({ late: 'late' }, { pause: v1.PauseMode.PAUSE_MODE_KEEP });
  await expectProbes();
  await client.serve({ late: 'late' });
  t.strictSame((await record.done).logprobs, alone.logprobs, 'though it had the only slot, and the cache');

  await client.serve({ late: 'late' }, { asleep: true });
  await expectProbes();
  await client.serve({ late: 'late' });
  t.strictSame((await client.generate(request)).logprobs, alone.logprobs);
  await t.rejects(target.score({ kind: 'weights', digest: 'other' }, promptIds), /not staged/);
});

for (const [options, tolerance] of [
  [{ threads: 2, kvMemory: 12 * 64 * 512 }, 1e-4],
  [{ operators: 'typescript' }, 1e-4],
  [{ quantize: 'int8' }, 0.3],
]) {
  t.test(`adapters and the base model share a batch: ${JSON.stringify(options)}`, async (t) => {
    const client = await start(t, options);
    const scored = await Promise.all(names.map((adapter) => client.generate({ ...scoring, adapter })));
    for (const [at, name] of names.entries()) {
      t.ok(largestGap(scored[at].scores, expected[name]) < tolerance, name);
      if (name) t.ok(largestGap(expected[''], expected[name]) > 0.6, 'and it is no base model');
    }
    if (options.operators) return;

    const requests = Array.from({ length: 30 }, (_, at) => {
      return { promptIds: promptIds.slice(0, 5 + 2 * at), adapter: names[(at * 7) % 4], seed: at, maxTokens: 40 };
    });
    const crowd = await Promise.all(requests.map((request) => client.generate(request)));
    for (const [at, request] of requests.slice(0, 8).entries()) {
      const alone = await client.generate({ ...request, cacheSalt: `${at}` });
      t.same(crowd[at].logprobs, alone.logprobs, 'the same bits alone and in a crowd');
    }
  });
}

t.test('a version shares no prefix with another, and a running sequence goes on under the new one', async (t) => {
  const client = await start(t);
  const request = { promptIds, adapter: 'all', maxTokens: 400 };
  await client.generate({ promptIds, maxTokens: 1 });
  const running = client.submit(request);
  await client.until(() => running.tokenIds.length > 0);
  t.equal(running.cachedTokens, 0, "the base model's prefix does not serve");
  await client.serve({ all: 'all', some: 'some' }, { pause: 3 });
  const switched = running.tokenIds.length;
  await client.serve({ all: 'some' });
  const { tokenIds, logprobs } = await running.done;
  const again = await client.generate({
    promptIds: [...promptIds, ...tokenIds],
    adapter: 'all',
    scoreFrom: 1,
    maxTokens: 0,
  });
  t.ok(largestGap(again.scores.slice(0, 69), expected.some) < 1e-4);
  t.ok(largestGap(again.scores.slice(69 + switched), logprobs.slice(switched)) < 1e-5);
  t.equal((await client.generate({ promptIds, maxTokens: 1 })).cachedTokens, 69, "the base model's prefix stays");

  await client.serve({ all: 'some' }, { asleep: true });
  await client.serve({ all: 'some' });
  t.ok(
    largestGap((await client.generate({ ...scoring, adapter: 'all' })).scores, expected.some) < 1e-4,
    'after a sleep',
  );
});

t.test('a sequence that keeps its blocks under a new version says so, and leaves no prefix', async (t) => {
  const client = await start(t);
  const running = client.submit({ promptIds, adapter: 'all', maxTokens: 400, tokensPerUpdate: 32 });
  await client.until(() => running.tokenIds.length > 0);
  await client.serve({ all: 'some' }, { pause: 3 });
  const switched = running.tokenIds.length;
  await client.serve({ all: 'some' });
  const { tokenIds, contexts } = await running.done;
  t.same(contexts, [...Array(switched).fill(','), ...Array(400 - switched).fill(',all')]);
  const again = { promptIds: [...promptIds, ...tokenIds], adapter: 'all', maxTokens: 1 };
  t.equal((await client.generate(again)).cachedTokens, 0);
  await client.target.stageAdapter('all', adapters.all.folder);
  await client.serve({ all: 'all' });
  t.ok((await client.generate(again)).cachedTokens < promptIds.length + switched, 'nor under the old version');
});

t.test('an adapter that takes over the memory of an earlier one keeps nothing of it', async (t) => {
  const client = await start(t);
  for (const [digest, modules] of [
    ['q', /q_proj$/],
    ['k', /k_proj$/],
    ['v', /v_proj$/],
  ]) {
    const { folder, merged } = tinyAdapter(model, { modules });
    await client.target.stageAdapter(digest, folder);
    await client.serve({ a: digest });
    if (digest !== 'v') continue;
    const judge = await localEngine(merged(checkpoint));
    t.ok(
      largestGap((await client.generate({ ...scoring, adapter: 'a' })).scores, (await judge.generate(scoring)).scores) <
        1e-4,
    );
    await judge.target.close();
  }
});

t.test('past the count, adapters take turns, and no sequence feels it', async (t) => {
  const client = await start(t, { adapterLimits: { count: 1, rank: 19 } });
  const requests = Array.from({ length: 24 }, (_, at) => {
    return { promptIds: promptIds.slice(0, 5 + at), adapter: names[(at * 3) % 4], seed: at, maxTokens: 30 };
  });
  const crowd = requests.map((request) => client.submit(request));
  await client.until(() => crowd[1].tokenIds.length > 0);
  await client.serve({ all: 'all', some: 'some', late: 'late', twin: 'all' }, { asleep: true });
  await client.serve({ all: 'all', some: 'some', late: 'late' });
  await Promise.all(crowd.map(({ done }) => done));
  for (const [at, request] of requests.slice(0, 8).entries()) {
    t.same(crowd[at].logprobs, (await client.generate({ ...request, cacheSalt: `${at}` })).logprobs);
  }
  for (const adapter of names) {
    t.ok(largestGap((await client.generate({ ...scoring, adapter })).scores, expected[adapter]) < 1e-4, adapter);
  }
});

t.test('a merged adapter follows the base under a running sequence, and never a folder that has changed', async (t) => {
  const own = tinyCheckpoint(checkpoint);
  const client = await localEngine(own, { adapterLimits: { count: 1, rank: 19 } });
  t.teardown(() => client.target.close());
  const head = tinyAdapter(model, { modules: /lm_head|q_proj/ });
  const next = { ...checkpoint, seed: 5 };
  const list = [{ name: 'head', digest: 'head', version: '1' }];
  await client.target.stageAdapter('head', head.folder);
  await client.target.apply(orders({ adapters: list }));
  const running = client.submit({ promptIds, adapter: 'head', maxTokens: 300 });
  await client.until(() => running.tokenIds.length > 0);
  await client.target.apply(orders({ adapters: list, pause: 3 }));
  const switched = running.tokenIds.length;

  utimesSync(join(own, 'model.safetensors'), 1, 1);
  await t.rejects(client.target.stageAdapter('other', head.folder), /has changed. Send them as a weight update/);
  await client.target.stage('next', tinyCheckpoint(next));
  await client.target.apply(orders({ adapters: list, checkpointDigest: 'next' }));
  const { tokenIds, logprobs } = await running.done;
  const judge = await localEngine(head.merged(next));
  const { scores } = await judge.generate({ ...scoring, promptIds: [...promptIds, ...tokenIds] });
  await judge.target.close();
  t.ok(switched < 300 && largestGap(scores.slice(69 + switched), logprobs.slice(switched)) < 1e-4);
});

t.test("routed experts can be merged, as a GPU's are", async (t) => {
  const options = { architecture: 'qwen3_moe' };
  const mixture = tinyCheckpoint(options);
  const [config, { folder, merged }] = [readModelConfig(mixture), tinyAdapter(mixture, { modules: /experts\./ })];
  const open = (folder) => openWeights(openSource({ folder }), config);
  const adapter = readAdapter(openSource({ folder }), config, 8);
  const [found, wanted] = [mergeAdapter(open(mixture), adapter, adapter.changes), open(merged(options))];
  t.match([...found.keys()].join(), /experts\.gate_up_proj/);
  for (const [name, weight] of found) {
    const values = valuesOf(wanted.get(name));
    t.ok(
      valuesOf(weight).every((value, at) => Math.abs(value - values[at]) < 1e-6),
      name,
    );
  }
});

t.test('what would change the arithmetic is refused by name', async (t) => {
  const read = (options) => readAdapter(openSource(tinyAdapter(model, options)), readModelConfig(model), 8);
  const renamed = (from, to) => (all) => all.map((tensor) => ({ ...tensor, name: tensor.name.replace(from, to) }));
  const filled = (value) => (all) => all.map((tensor) => ({ ...tensor, values: tensor.values.fill(value) }));
  const fields = {
    peft_type: 'LOHA',
    modules_to_save: ['lm_head'],
    init_lora_weights: 'pissa_niter_4',
    trainable_token_indices: [0],
    arrow_config: { top_k: 2 },
    layer_replication: [[0, 1]],
    next_years_variant: { on: true },
  };
  for (const [field, value] of Object.entries(fields))
    t.throws(() => read({ config: { [field]: value } }), new RegExp(field));
  t.throws(() => read({ rank: 9 }), /rank 9, but --max-lora-rank is 8/);
  t.throws(() => read({ config: { r: 2 } }), /lora_A\.weight .* has shape \[4,64\], but the model needs \[2,64\]/);
  t.throws(() => read({ edit: renamed(/^/, 'policy.') }), /has policy\..*q_proj\.lora_A/);
  t.throws(() => read({ config: { use_dora: true } }), /lacks the tensor .*lora_magnitude_vector/);
  t.throws(() => read({ edit: (all) => all.slice(1) }), /lacks the tensor .*q_proj\.lora_A/);
  t.throws(() => read({ edit: filled(Number.NaN) }), /non-finite/);
  t.throws(() => read({ edit: filled(0) }), /partly written/);
  t.throws(() => read({ edit: () => [] }), /no tensor/);

  t.same(read({ edit: renamed('base_model.model.', '') }), read(), 'names without the prefix');
  t.same(read({ edit: renamed('.weight', '.default.weight') }), read(), "with the adapter's own name");
  t.equal(
    read({ gain: 0, config: { modules_to_save: [], loftq_config: {}, lora_dropout: 0.1 } }).changes.size,
    14,
    'an untrained one',
  );
});
