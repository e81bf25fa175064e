import { copyFileSync, readdirSync, readFileSync, rmSync, truncateSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import t from 'tap';
import { v1 } from '#proto/contract.js';
import { StagedWeights } from '#worker/backends/engine/staged-weights.js';
import { listTensors } from '#worker/ground/checkpoint/safetensors.js';
import { Refusal } from '#worker/ground/refusal.js';
import { ABORTED, largestGap, localEngine, orders, tokens } from '../../../support/engine-client.js';
import { until } from '../../../support/processes.js';
import { tinyCheckpoint } from '../../../support/tiny-checkpoint.js';

const { PAUSE_MODE_KEEP, PAUSE_MODE_RECOMPUTE, PAUSE_MODE_WAIT } = v1.PauseMode;
const config = { max_position_embeddings: 4096 };
const folders = { default: tinyCheckpoint({ config }), next: tinyCheckpoint({ config, seed: 2 }) };
const [client, ...judges] = await Promise.all([
  localEngine(folders.default, { maxNumSeqs: 2 }),
  localEngine(folders.default),
  localEngine(folders.next),
]);
const backend = client.target;
t.teardown(() => Promise.all([client, ...judges].map(({ target }) => target.close())));

const promptIds = tokens(1, 50);
const digests = { default: '', next: 'b' };
const state = (weightVersion, pause) => orders({ weightVersion, checkpointDigest: digests[weightVersion], pause });
const stage = (version) => backend.stage(digests[version], folders[version]);

/** How far a record's logprobs are from those that workers with one set of weights each give its tokens. */
async function gapToLabels({ tokenIds, logprobs, versions }) {
  const scoring = { promptIds: [...promptIds, ...tokenIds], maxTokens: 0, scoreFrom: promptIds.length };
  const [before, after] = await Promise.all(judges.map((judge) => judge.generate(scoring)));
  const expected = versions.map((version, at) => (version === 'next' ? after : before).scores[at]);
  return largestGap(logprobs, expected);
}

/** Two running sequences and a queued one on the starting weights, too long to end by themselves, with `next` staged. */
async function busy() {
  await stage('default');
  await backend.apply(state('default'));
  await stage('next');
  const records = client.submit({ promptIds, maxTokens: 4000, choices: 3 });
  await client.until(() => records[1].tokenIds.length > 3);
  return records;
}

async function stopAfterTokens(records, version) {
  await client.until(() => records.slice(0, 2).every(({ versions }) => versions.at(-3) === version));
  await backend.end(
    records.map(({ attempt }) => attempt),
    ABORTED,
  );
}

t.test('running sequences go on across updates, each token with the logprob of its label', async (t) => {
  const records = await busy();
  await stage('next');
  await backend.apply(state('next'));
  const switched = records[0].versions.length;
  await client.until(() => records[0].versions.length > switched);
  t.equal(records[0].versions[switched], 'next');
  await stopAfterTokens(records, 'next');
  for (const record of records.slice(0, 2)) t.ok((await gapToLabels(record)) < 1e-4);

  await stage('default');
  await backend.apply(state('default'));
  const fresh = await client.generate({ promptIds });
  t.equal(fresh.cachedTokens, 0);
  t.ok((await gapToLabels(fresh)) < 1e-4, 'the starting weights can come back');
});

for (const [name, pause] of Object.entries({ keep: PAUSE_MODE_KEEP, recompute: PAUSE_MODE_RECOMPUTE })) {
  t.test(`nothing decodes during a pause in mode ${name}`, async (t) => {
    const records = await busy();
    await backend.apply(state('default', pause));
    const frozen = records[0].tokenIds.length;
    t.equal(client.load.running, pause === PAUSE_MODE_KEEP ? 2 : 0);
    await backend.apply(state('next', pause));
    await sleep(30);
    t.equal(records[0].tokenIds.length, frozen);
    await backend.apply(state('next'));
    await stopAfterTokens(records, 'next');
    t.equal(records[0].versions.indexOf('next'), frozen);
    t.equal((await gapToLabels(records[0])) < 1e-4, pause !== PAUSE_MODE_KEEP, 'only keep mixes the weights');
    const later = pause === PAUSE_MODE_KEEP ? 'default,' : ',';
    t.same(
      records[0].contexts,
      records[0].versions.map((version) => (version === 'next' ? later : ',')),
      'and says so',
    );
    const mixed = await client.generate({ promptIds: [...promptIds, ...records[0].tokenIds], maxTokens: 1 });
    t.equal(mixed.cachedTokens === 0, pause === PAUSE_MODE_KEEP, 'mixed keys and values are not kept as a prefix');
    t.ok((await gapToLabels(await client.generate({ promptIds }))) < 1e-4, 'no old prefix serves a new request');
  });
}

t.test('a context is that of the oldest weights, until a flush has it computed again', async (t) => {
  const [record, ...others] = await busy();
  await backend.apply(state('next', PAUSE_MODE_KEEP));
  await stage('default');
  await backend.apply({ ...state('default', PAUSE_MODE_KEEP), weightVersion: 'third' });
  await stage('next');
  await backend.apply(state('next', PAUSE_MODE_KEEP));
  await backend.apply(state('next'));
  await backend.flushCache();
  const flushed = record.tokenIds.length;
  await client.until(() => record.tokenIds.length > flushed);
  await backend.flushCache(true);
  const recomputed = record.tokenIds.length;
  await client.until(() => record.tokenIds.length > recomputed + 2);
  await stopAfterTokens([record, ...others], 'next');
  t.same([record.contexts[recomputed - 1], record.contexts[recomputed]], ['default,', ',']);
  const scoring = {
    promptIds: [...promptIds, ...record.tokenIds],
    maxTokens: 0,
    scoreFrom: promptIds.length + recomputed,
  };
  t.same(record.logprobs.slice(recomputed), (await judges[1].generate(scoring)).scores);
});

t.test('a pause in mode wait lets running sequences go on, across an update too, and admits none', async (t) => {
  const records = await busy();
  await backend.apply(state('default', PAUSE_MODE_WAIT));
  await backend.apply(state('next', PAUSE_MODE_WAIT));
  await stopAfterTokens(records.slice(0, 2), 'next');
  await backend.flushCache();
  t.match(client.load, { running: 0, queued: 1 });
  t.ok((await gapToLabels(records[0])) < 1e-4);
  await backend.apply(state('next'));
  await client.until(() => records[2].tokenIds.length > 0);
  backend.cancel([records[2].attempt]);
});

t.test('a bad checkpoint is refused by name, and the old weights go on serving', async (t) => {
  const folder = tinyCheckpoint({ config });
  const file = join(folder, 'model.safetensors');
  const bytes = readFileSync(file);
  bytes.writeFloatLE(Number.NaN, bytes.length - 4);
  writeFileSync(file, bytes);
  const error = await backend.stage('bad', folder).catch((error) => error);
  t.type(error, Refusal);
  t.match(error.message, /lm_head.weight .* non-finite/);
  await t.rejects(backend.apply(orders({ checkpointDigest: 'bad' })), /not staged/);
  t.ok((await gapToLabels(await client.generate({ promptIds }))) < 1e-4);
});

t.test(
  'a half-written or overflowing checkpoint is refused before it is staged, and a merely bad one is not',
  async (t) => {
    /** Fills the tensors that match, from a share of their length on. */
    const filled = (pattern, value, from = 0) => {
      const folder = tinyCheckpoint({ config, shards: 2 });
      for (const [name, { file, offset, bytes }] of listTensors(folder)) {
        const data = readFileSync(file);
        if (pattern.test(name))
          writeFileSync(
            file,
            data.fill(Buffer.from(Float32Array.of(value).buffer), offset + from * bytes, offset + bytes),
          );
      }
      return folder;
    };
    const running = client.submit({ promptIds, maxTokens: 300 });
    for (const [folder, message] of [
      [filled(/layers.1|model.norm|lm_head/, 0), /ends in zeros/],
      [filled(/layers.0.mlp.down_proj/, 0, 0.5), /down_proj.weight ends in zeros/],
      [filled(/lm_head/, 3e38), /lm_head.weight .* overflow/],
      [filled(/lm_head/, 0.5), /trial run.*same probability/],
      [filled(/proj|norm/, 1e17), /trial run/],
    ]) {
      await t.rejects(backend.stage('damaged', folder), { message });
    }
    for (const [at, folder] of [filled(/down_proj|o_proj/, 0), filled(/norm/, 100), filled(/layers/, 0.01)].entries()) {
      await t.resolves(backend.stage(`bad${at}`, folder));
    }
    t.ok((await gapToLabels(await running.done)) < 1e-4, 'a trial disturbs no sequence');
  },
);

t.test("another model's checkpoint is refused, though its tensors would fit", async (t) => {
  await t.rejects(backend.stage('rope', tinyCheckpoint({ config: { rope_theta: 100 } })), /ropeTheta/);
});

for (const quantize of [undefined, 'int8']) {
  t.test(`updates untie a head and tie it again, in ${quantize ?? 'float32'}`, async (t) => {
    const tied = tinyCheckpoint({ tied: true });
    // The same tensors as the tied model's, and a head.
    const [untied, moved, bare] = [1, 2, 3].map(() => tinyCheckpoint());
    copyFileSync(join(tied, 'config.json'), join(moved, 'config.json'));
    rmSync(join(bare, 'config.json'));
    const scoring = { promptIds, maxTokens: 0, scoreFrom: 1 };
    const engines = await Promise.all([tied, moved].map((folder) => localEngine(folder, { quantize })));
    t.teardown(() => Promise.all(engines.map(({ target }) => target.close())));
    const [one, two] = await Promise.all(engines.map(async (engine) => (await engine.generate(scoring)).scores));
    t.ok(largestGap(one, two) > 1);
    const updates = [moved, tied, untied, tied, bare].map((folder) => [engines[0], folder]);
    for (const [at, [engine, folder]] of [...updates, [engines[1], tied]].entries()) {
      await engine.target.stage(`${at}`, folder);
      await engine.target.apply(orders({ weightVersion: `${at}`, checkpointDigest: `${at}` }));
      t.strictSame((await engine.generate(scoring)).scores, folder === tied ? one : two);
    }
  });
}

t.test('bare shards can be staged, and then destroyed', async (t) => {
  const folder = tinyCheckpoint({ config, seed: 2, shards: 3 });
  for (const name of readdirSync(folder)) if (!name.endsWith('.safetensors')) rmSync(join(folder, name));
  await backend.stage('shards', folder);
  for (const name of readdirSync(folder)) truncateSync(join(folder, name));
  rmSync(folder, { recursive: true });
  await backend.apply(orders({ weightVersion: 'next', checkpointDigest: 'shards' }));
  t.ok((await gapToLabels(await client.generate({ promptIds }))) < 1e-4);
});

t.test('twenty updates leave no weights behind', async (t) => {
  const folder = tinyCheckpoint({ config: { vocab_size: 40_000 } });
  const large = await localEngine(folder, { maxNumSeqs: 1 });
  t.teardown(() => large.target.close());
  const sizes = [];
  for (let update = 0; update < 20; update++) {
    await large.target.stage(`${update}`, folder);
    await large.target.apply(orders({ checkpointDigest: `${update}` }));
    await large.generate({ promptIds, maxTokens: 1 });
    sizes.push(process.memoryUsage.rss());
  }
  const weightBytes = 2 * 40_000 * 64 * 4;
  const growth = (Math.min(...sizes.slice(-3)) - Math.max(...sizes.slice(0, 5))) / weightBytes;
  t.ok(growth < 4, `memory grew by ${growth} sets of weights`);
});

t.test('a stage that is not taken expires, and goes before another is loaded', async (t) => {
  const [closed, closedAtLoad] = [[], []];
  const load = async (folder) => {
    closedAtLoad.push(closed.join());
    return folder;
  };
  const free = (weights) => closed.push(weights);
  const staged = new StagedWeights(load, free);
  for (const digest of ['a', 'a', 'b']) await staged.stage(digest, digest);
  t.equal(staged.take('a'), undefined);
  await Promise.all([staged.stage('c', 'c'), staged.close()]);
  t.same(closedAtLoad, ['', 'a', 'a,b']);
  t.same(closed, ['a', 'b', 'c']);

  const brief = new StagedWeights(load, free, 1);
  await brief.stage('d', 'd');
  await until(() => closed.includes('d'));
  t.equal(brief.take('d'), undefined);
});
