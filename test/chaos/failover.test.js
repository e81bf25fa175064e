import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import t from 'tap';
import { until } from '../support/processes.js';
import { scenario, sharedCluster, size } from './cluster.js';
import { loadOf, randomIntegers, sample } from './traffic.js';

const WAVE = 40;
const NEAR_TIE = 1e-4;

/**
 * Whether a first difference is a near-tie: whether moving some logits against the others by 1e-4 makes an undisturbed
 * run take the other turn too. Moving all IDs below a split covers ties between tokens, ranges and filter boundaries.
 */
async function isNearTie({ url, model }, { seed, choice, ids, instead }) {
  const length = JSON.parse(readFileSync(join(model, 'config.json'), 'utf8')).vocab_size;
  const distance = (split) => Math.abs(2 * split - ids.at(-1) - instead - 1);
  for (const split of Array.from({ length }, (_, id) => id).sort((a, b) => distance(a) - distance(b))) {
    for (const bias of [NEAR_TIE, -NEAR_TIE]) {
      const logit_bias = { ...new Array(split).fill(bias) };
      const nudged = (await sample(url, seed, { logit_bias }))[choice];
      if (ids.every((id, position) => id === nudged[position])) return true;
    }
  }
  return false;
}

t.test('workers are killed, frozen and restarted, and every sample is what it would have been', scenario, async (t) => {
  const cluster = await sharedCluster();
  const { url, workers, metric } = cluster;
  const waves = Array.from({ length: size(25, 6) }, (_, wave) =>
    Array.from({ length: WAVE }, (_, at) => wave * WAVE + at),
  );
  const run = (seeds) => Promise.all(seeds.map((seed) => sample(url, seed)));
  const expected = [];
  for (const seeds of waves) expected.push(...(await run(seeds)));

  const mishaps = [
    (worker) => worker.restart('SIGKILL'),
    async (worker, finished) => {
      worker.process.child.kill('SIGSTOP');
      await finished;
      worker.process.child.kill('SIGCONT');
    },
    (worker) => worker.restart('SIGTERM'),
  ];
  const random = randomIntegers(1);
  const actual = [];
  for (const [wave, seeds] of waves.entries()) {
    const finished = run(seeds);
    const busy = await cluster.busy();
    await sleep(random(100));
    // A restart goes on into the next waves, so two workers may be away at once.
    void mishaps[wave % mishaps.length](busy[random(busy.length)], finished);
    actual.push(...(await finished));
  }
  await Promise.all(workers.map(({ restarted }) => restarted));
  await cluster.whole();

  const differences = actual.flatMap((choices, seed) =>
    choices.flatMap((ids, choice) => {
      const position = ids.findIndex((id, at) => id !== expected[seed][choice][at]);
      return position < 0
        ? []
        : { seed, choice, ids: ids.slice(0, position + 1), instead: expected[seed][choice][position] };
    }),
  );
  if (t.ok(differences.length <= 5, 'differences are rare', { differences })) {
    for (const difference of differences) t.ok(await isNearTie(cluster, difference), 'a near-tie', { difference });
  }
  for (const reason of ['crash', 'hang', 'drain']) {
    const moved = await metric(`tokenwire_gateway_failovers_total{reason="${reason}"}`);
    t.ok(moved > 0, `${moved} sequences moved after a ${reason}`);
  }
  await until(async () => (await loadOf(url)) === 0);
  const tokens = actual.flat(2).length;
  t.comment(`${actual.length} requests, ${tokens} tokens, ${waves.length} mishaps, ${differences.length} near-ties`);
});
