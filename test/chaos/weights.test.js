import { readdirSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { localEngine } from '../support/engine-client.js';
import { until } from '../support/processes.js';
import { tinyCheckpoint } from '../support/tiny-checkpoint.js';
import { background, scenario, size, startCluster } from './cluster.js';
import { get, keepBusy, post, promptIds } from './traffic.js';

const UPDATES = size(20, 4);
const PROMPT_LENGTH = 24;

/** Version N has the weights of seed N + 1, and "default" is version 0. */
const checkpointOf = (version, folder) => tinyCheckpoint({ seed: (Number(version) || 0) + 1, folder });
const median = (values) => Math.round(values.toSorted((a, b) => a - b)[values.length >> 1]);

/** As a trainer does it: saves a folder, calls, and deletes the folder. */
async function update({ weightsRoot }, gateway, version) {
  const folder = checkpointOf(version, join(weightsRoot, `step-${version}`));
  try {
    return await post(gateway.url, '/update_weights_from_disk', { model_path: folder, weight_version: version });
  } finally {
    rmSync(folder, { recursive: true });
  }
}

/** Four prompts come again and again, so a prefix that outlived its weights would be used. */
async function rollout(url, seed, settings) {
  const prompt = promptIds(seed % 4, PROMPT_LENGTH);
  const body = { prompt, seed, max_tokens: 200, temperature: 1, ignore_eos: true, logprobs: 0, return_token_ids: true };
  const { choices, metadata } = await post(url, '/v1/completions', { ...body, ...settings });
  const [{ token_ids, logprobs }] = choices;
  return { ids: [...prompt, ...token_ids], logprobs: logprobs.token_logprobs, spans: metadata.weight_versions };
}

/** Scores every span on an engine that was started from its version's weights and has never had others. */
async function checkLogprobs(t, rollouts) {
  const spans = rollouts.flatMap((each) => each.spans.map((span) => ({ ...each, ...span })));
  const gaps = [];
  for (const version of new Set(spans.map(({ version }) => version))) {
    const judge = await localEngine(checkpointOf(version));
    const own = spans.filter((span) => span.version === version);
    const checks = own.map(async ({ ids, logprobs, start, end }) => {
      const promptIds = ids.slice(0, PROMPT_LENGTH + end);
      const { scores } = await judge.generate({ promptIds, scoreFrom: PROMPT_LENGTH + start, maxTokens: 0 });
      gaps.push(...scores.map((score, at) => Math.abs(score - logprobs[start + at])));
    });
    await Promise.all(checks);
    await judge.target.close();
  }
  const worst = gaps.reduce((a, b) => Math.max(a, b));
  t.equal(gaps.length, rollouts.length * 200, 'every token has a version');
  t.ok(worst < 1e-3, `the logprobs of ${gaps.length} tokens are within ${worst.toExponential(1)} of their version's`);
}

t.test('weight updates', scenario, async (t) => {
  const cluster = await startCluster(t);
  const { url, gateways, workers, redis, checkpointDir } = cluster;
  /** The version of every serving worker, as each gateway sees it. */
  const versions = async () => {
    const lists = await Promise.all(gateways.map((gateway) => get(gateway.url, '/workers')));
    const serving = lists.flatMap((list) => list.workers).filter(({ is_healthy }) => is_healthy);
    return [...new Set([...lists, ...serving].map(({ weight_version }) => weight_version))];
  };
  const copying = () => until(() => readdirSync(checkpointDir).length > 2, { interval: 0 });
  const options = { timeout: 0 };

  await t.test('under load, through alternating gateways, with a worker killed during one', options, async (t) => {
    const stop = keepBusy(size(24, 8), (seed) => rollout(url, seed, background));
    const durations = [];
    for (let version = 1; version <= UPDATES; version++) {
      const [victim] = await cluster.busy();
      const started = performance.now();
      const updated = update(cluster, gateways[version % 2], version);
      if (version === 3) void Promise.race([copying(), updated]).then(() => victim.restart('SIGKILL'));
      await updated;
      durations.push(performance.now() - started);
      t.same(await versions(), [`${version}`]);
      t.same((await rollout(url, version)).spans, [{ version: `${version}`, start: 0, end: 200 }]);
    }
    await cluster.whole();
    const { results, failures } = await stop();
    t.same([failures, await versions(), readdirSync(checkpointDir).length], [[], [`${UPDATES}`], 2]);
    const mixed = results.filter(({ spans }) => spans.length > 1).length;
    t.ok(mixed > 0, `${mixed} of ${results.length} requests went on across an update`);
    await checkLogprobs(t, results);

    const started = performance.now();
    await workers[0].restart('SIGKILL');
    t.comment(
      `an update under load: ${median(durations)} ms; a cold start: ${median([performance.now() - started])} ms`,
    );
    await cluster.whole();
  });

  await t.test('two at once', options, async (t) => {
    for (let round = 0; round < size(10, 3); round++) {
      const calls = gateways.map((gateway, index) => update(cluster, gateway, 100 + 2 * round + index));
      const outcomes = await Promise.allSettled(calls);
      const won = outcomes.flatMap(({ value }) => value?.weight_version ?? []);
      const [now, ...others] = await versions();
      t.ok(won.includes(now) && others.length === 0, `${won.join(' and ')} won, and the pool has ${now}`);
      t.same(
        outcomes.filter(({ reason }) => reason && reason.status !== 409),
        [],
      );
    }
  });

  await t.test('a gateway is killed before its commit, and another after it', options, async (t) => {
    const [before] = await versions();
    // A frozen worker holds the update at its staging.
    workers[0].process.child.kill('SIGSTOP');
    const kept = readdirSync(checkpointDir);
    const lost = update(cluster, gateways[0], 200).catch(() => 'lost');
    await until(() => readdirSync(checkpointDir).some((name) => !name.startsWith('.') && !kept.includes(name)));
    const restarted = gateways[0].restart('SIGKILL');
    workers[0].process.child.kill('SIGCONT');
    await restarted;
    await cluster.whole();
    t.comment(`the first update was ${await lost}`);
    t.match(await versions(), { length: 1, 0: new RegExp(`^(${before}|200)$`) });

    const updated = update(cluster, gateways[1], 201).catch(() => {});
    await until(async () => (await get(gateways[0].url, '/get_weight_version')).weight_version === '201', {
      interval: 0,
    });
    await Promise.all([gateways[1].restart('SIGKILL'), updated]);
    await cluster.whole();
    t.same(await versions(), ['201']);
  });

  await t.test('Redis comes back empty, and then all but Redis are killed', options, async (t) => {
    await redis.stop();
    await t.rejects(update(cluster, gateways[0], 300), { status: 503 });
    const rollouts = [await rollout(url, 0)];
    await Promise.all([...gateways.map((gateway) => gateway.restart('SIGKILL')), redis.restart()]);
    await cluster.whole();
    t.same(await versions(), ['201']);

    await until(() => update(cluster, gateways[1], 301));
    await Promise.all([...gateways, ...workers].map((node) => node.restart('SIGKILL')));
    rollouts.push(...(await Promise.all([0, 1, 2, 3].map((seed) => rollout(url, seed)))));
    t.same([...new Set(rollouts.flatMap(({ spans }) => spans.map(({ version }) => version)))], ['201', '301']);
    await checkLogprobs(t, rollouts);
  });
});
