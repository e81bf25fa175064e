// A training run's worth of rollouts, while everything that can fail does, and everything that can change does too.
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import t from 'tap';
import { localEngine, orders } from '../support/engine-client.js';
import { until } from '../support/processes.js';
import { tinyAdapter } from '../support/tiny-adapter.js';
import { tinyCheckpoint } from '../support/tiny-checkpoint.js';
import { scenario, size, startCluster } from './cluster.js';
import { eventsOf, get, post, promptIds, randomIntegers } from './traffic.js';

const ROLLOUTS = size(100_000, 1000);
const GROUP = 4;

/** A label is the seed of its weights, and "default" is 1. */
const weightsOf = (label, folder) => tinyCheckpoint({ seed: Number(label) || 1, folder });
const adapterOf = (model, label, folder) => tinyAdapter(model, { seed: Number(label), folder }).folder;

/** One group of samples. It is sent again only for what a client must expect: a lost gateway, or a session without Redis. */
async function rollOut(url, seed, retries) {
  const session = seed % 5 === 0 && `/sessions/step%2F${seed}`;
  // A few groups outgrow the cache.
  const length = seed % 50 === 1 ? 400 : 8 + (seed % 16);
  const stream = seed % 2 === 1 && !session;
  const fields = {
    model: seed % 3 ? 'default' : 'policy',
    seed,
    n: GROUP,
    max_tokens: length,
    ignore_eos: true,
    return_token_ids: true,
    stream,
  };
  const [path, body] = session
    ? [
        `${session}/v1/chat/completions`,
        { messages: [{ role: 'user', content: `Task ${seed % 7}` }], logprobs: true, ...fields },
      ]
    : ['/v1/completions', { prompt: promptIds(seed % 7, 70), logprobs: 0, ...fields }];
  for (;;) {
    const events = await fetch(url + path, {
      method: 'POST',
      body: JSON.stringify(body),
      headers: { 'idempotency-key': 'only' },
    })
      .then(async (reply) => {
        if (reply.ok) return stream ? eventsOf(reply) : [await reply.json()];
        throw new Error(`${reply.status} ${await reply.text()}`);
      })
      .catch((error) => {
        const gone = /^502 |broke off|terminated|fetch failed/.test(error.message);
        if (!gone && !(session && /store_unavailable|^409 .*Idempotency-Key/.test(error.message))) throw error;
        retries[gone ? 'gateway' : 'store']++;
      });
    if (!events) await sleep(100);
    else return choicesOf(events).map((choice) => ({ ...choice, length, session }));
  }
}

function choicesOf(events) {
  const { sglext, session } = events.findLast((event) => event.sglext);
  const pieces = events.flatMap(({ choices }) => choices);
  return sglext.completion_token_ids.map((output, index) => ({
    prompt: sglext.prompt_token_ids,
    output,
    spans: sglext.weight_versions[index],
    turn: session?.turns[index],
    logprobs: pieces.flatMap((piece) =>
      piece.index === index
        ? (piece.logprobs.token_logprobs ?? piece.logprobs.content.map(({ logprob }) => logprob))
        : [],
    ),
  }));
}

function faultsOf({ workers, gateways, redis }) {
  const pick = (nodes, turn) => nodes[turn % nodes.length];
  const frozen = async (signal, ms) => {
    signal('SIGSTOP');
    await sleep(ms);
    signal('SIGCONT');
  };
  const freeze = (node, ms) => frozen((signal) => node.process.child.kill(signal), ms);
  const long = size(2500, 500);
  return [
    (turn) => pick(workers, turn).restart('SIGKILL'),
    (turn) => pick(gateways, turn).restart('SIGKILL'),
    () => redis.restart(),
    (turn) => freeze(pick(workers, turn), long),
    (turn) => freeze(pick(gateways, turn), long),
    () => frozen((signal) => (signal === 'SIGSTOP' ? redis.freeze() : redis.thaw()), long),
    (turn) => pick(workers, turn).restart('SIGTERM'),
    (turn) => pick(gateways, turn).restart('SIGTERM'),
  ];
}

/** Scores each span on an engine that has never had other weights, and returns how many logprobs differ in any bit. */
async function rescore(model, rollouts) {
  const versions = new Map();
  for (const rollout of rollouts) {
    for (const span of rollout.spans) {
      const [base, adapter] = span.adapter ? [span.base_version, span.version] : [span.version, ''];
      if (!versions.has(base)) versions.set(base, new Map());
      if (!versions.get(base).get(adapter)?.push([rollout, span])) versions.get(base).set(adapter, [[rollout, span]]);
    }
  }
  const counts = { tokens: 0, wrong: 0 };
  for (const [base, adapters] of versions) {
    const judge = await localEngine(weightsOf(base), { threads: 2, adapterLimits: { count: 1, rank: 4 } });
    for (const [digest, spans] of adapters) {
      if (digest) await judge.target.stageAdapter(digest, adapterOf(model, digest));
      await judge.target.apply(orders({ adapters: digest ? [{ name: 'policy', digest }] : [] }));
      const checks = spans.map(async ([{ prompt, output, logprobs }, { start, end }]) => {
        const request = {
          promptIds: [...prompt, ...output.slice(0, end)],
          scoreFrom: prompt.length + start,
          maxTokens: 0,
        };
        const { scores } = await judge.generate({ ...request, adapter: digest && 'policy' });
        counts.tokens += scores.length;
        counts.wrong += scores.filter((score, at) => Math.fround(score) !== logprobs[start + at]).length;
      });
      await Promise.all(checks);
    }
    await judge.target.close();
  }
  return counts;
}

t.test('a training run', { ...scenario, timeout: 0 }, async (t) => {
  const workerArgs = ['--enable-lora', '--kv-memory', 17 * 64 * 512];
  const cluster = await startCluster(t, { workerArgs, redisConfig: ['appendonly yes', 'appendfsync always'] });
  const { url, model, weightsRoot } = cluster;
  /** A control call is safe to repeat, so the trainer repeats it until it succeeds. */
  const control = (path, body) => until(() => post(url, path, body), { interval: 100, timeout: 120_000 });
  const loadAdapter = (label) => {
    const lora_path = adapterOf(model, label, join(weightsRoot, 'adapter'));
    return control('/v1/load_lora_adapter', { lora_name: 'policy', lora_path, weight_version: label });
  };
  await loadAdapter(1);

  const [rollouts, retries, done] = [[], { gateway: 0, store: 0 }, { faults: 0, steps: 0, preemptions: 0 }];
  const faults = faultsOf(cluster);
  let seed = 0;
  const going = () => seed * GROUP < ROLLOUTS || done.faults < faults.length;
  const client = async () => {
    while (going()) {
      rollouts.push(...(await rollOut(url, seed++, retries)));
      // The short form has its rollouts before it has had every fault.
      if (seed * GROUP > ROLLOUTS) await sleep(300);
    }
  };
  const trainer = async () => {
    for (let label = 2; going(); label++, done.steps++) {
      await sleep(size(3000, 1000));
      const asleep = label % 3 === 0;
      if (asleep) await control('/sleep');
      await loadAdapter(label);
      if (label % 2)
        await control('/update_weights', {
          weight_dir: weightsOf(label, join(weightsRoot, 'weights')),
          weight_version: label,
        });
      if (asleep) await control('/wake_up');
    }
  };
  const saboteur = async () => {
    const random = randomIntegers(1);
    for (; going(); done.faults++) {
      const { loads } = await until(() => get(url, '/v1/loads'));
      done.preemptions = Math.max(done.preemptions, loads[0].num_preemptions);
      await faults[done.faults % faults.length](random(6));
      await cluster.whole();
      await sleep(size(random(2000), 0));
    }
  };
  await Promise.all([trainer(), saboteur(), ...Array.from({ length: size(32, 8) }, client)]);

  t.ok(
    rollouts.length >= ROLLOUTS && rollouts.length === seed * GROUP,
    `${rollouts.length} rollouts, ${JSON.stringify({ ...done, retries })}`,
  );
  t.ok(done.preemptions > 0);
  t.equal(rollouts.filter(({ output, length }) => output.length !== length).length, 0, 'each has all its tokens');

  const lines = (await (await fetch(`${url}/trajectories?prefix=step/`)).text()).trim().split('\n');
  const sessions = lines.map((line) => JSON.parse(line));
  t.equal(sessions.filter(({ lost }) => lost).length, 0, 'a Redis that syncs each write loses no session');
  const stored = new Map(
    sessions.flatMap(({ trajectories }) => trajectories).map(({ turns, token_ids }) => [turns[0].id, `${token_ids}`]),
  );
  const acknowledged = rollouts.filter(({ turn }) => turn);
  t.equal(
    acknowledged.filter(({ turn, prompt, output }) => stored.get(turn) !== `${prompt},${output}`).length,
    0,
    `all ${acknowledged.length} acknowledged turns are stored`,
  );
  t.equal(stored.size, acknowledged.length, 'and no other');

  const mixed = rollouts.filter(({ spans }) => spans.length > 1).length;
  const tokens = rollouts.reduce((sum, { length }) => sum + length, 0);
  t.same(
    await rescore(model, rollouts),
    { tokens, wrong: 0 },
    `${tokens} logprobs have their version's bits; ${mixed} rollouts span an update`,
  );
});
