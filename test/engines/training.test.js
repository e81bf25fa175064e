// Two real vLLMs in float32: TRL trains through them, and they take updates under load while one is killed.
import { setTimeout as sleep } from 'node:timers/promises';
import t from 'tap';
import { COMPLETIONS, user } from '../support/http-client.js';
import { startProcess, until } from '../support/processes.js';
import { largestGap, serveAndTrain } from './setup.js';

const STEPS = 6;
const UPDATES = 20;
const TOLERANCE = 1e-3;

const { server, http, trainer } = await serveAndTrain(t, ['--workers', 2, '--dtype', 'float32']);
const workers = async () => (await http.ok('/workers')).workers;
const mean = (values) => values.reduce((sum, value) => sum + value) / values.length;

t.test("TRL's GRPOTrainer raises the reward with full weights", async (t) => {
  const { rewards, gaps, probes } = await trainer('train', { steps: STEPS });
  const shown = rewards.map((reward) => reward.toFixed(2)).join(', ');
  t.ok(mean(rewards.slice(-3)) > rewards[0] + 0.2, `the rewards are ${shown}`);
  t.ok(Math.max(...gaps) < TOLERANCE, `TRL's logprobs are the engines' (largest gap ${Math.max(...gaps)})`);
  t.equal(probes.length, STEPS, 'a push for each step');
  const probeGaps = probes.map((probe) => probe?.mean_gap ?? Number.NaN);
  t.ok(Math.max(...probeGaps) < TOLERANCE, `each with a probe (largest mean gap ${Math.max(...probeGaps)})`);
});

t.test('a session under a filter', async (t) => {
  await trainer('push', { number: 0 });
  const temperature = 0.7;
  const messages = [];
  for (const question of ['Name a fruit.', 'And another?']) {
    messages.push(user(question));
    const body = { messages, temperature, top_p: 0.8, max_tokens: 12 };
    messages.push((await http.ok('/sessions/episode/v1/chat/completions', body)).choices[0].message);
  }
  const [trajectory] = (await http.ok('/sessions/episode/trajectories')).trajectories;
  t.equal(trajectory.turns.length, 2);
  for (const [column, divisor] of Object.entries({ tempered_logprobs: temperature, raw_logprobs: 1 })) {
    const { token_ids, turns } = trajectory;
    const spans = turns.map(({ start, end }) => ({ ids: token_ids.slice(0, end), start, temperature: divisor }));
    const found = turns.flatMap(({ start, end }) => trajectory[column].slice(start, end));
    const gap = largestGap(found, (await trainer('score', { number: 0, spans })).flat());
    t.ok(gap < TOLERANCE, `has transformers' ${column} (largest gap ${gap})`);
  }
  const audit = async (session) => {
    const run = startProcess(process.execPath, ['dist/cli/main.js', 'audit', session, '--url', server.url]);
    return [await run.exited, run.output()];
  };
  // This build has no trace replay, so it cannot give a forced token's logprob after the filter.
  t.match(await audit('episode'), [3, /cannot score processed logprobs.*2 of 2 turns within/s]);
  await http.ok('/sessions/plain/v1/chat/completions', { messages: messages.slice(0, 1), temperature, max_tokens: 12 });
  t.match(await audit('plain'), [0, /1 of 1 turns within/], 'without the filter, every column is audited');
});

/** One rollout, as its spans. Every other one has a filter, under which its tempered logprobs need a scoring pass. */
async function rollout(index) {
  const temperature = 0.8;
  const { choices, sglext } = await http.ok(COMPLETIONS, {
    prompt: `Story ${index}. Once upon a time`,
    max_tokens: 24,
    ignore_eos: true,
    temperature,
    top_p: index % 2 ? 0.9 : 1,
    logprobs: 0,
    logprobs_mode: 'tempered',
    return_token_ids: true,
  });
  const [{ prompt_token_ids: prompt, token_ids: output, logprobs }] = choices;
  return sglext.weight_versions[0].map(({ version, start, end }) => ({
    version,
    read: { ids: [...prompt, ...output.slice(0, end)], start: prompt.length + start, temperature },
    logprobs: logprobs.token_logprobs.slice(start, end),
  }));
}

/** Keeps some rollouts running until `stop`, and collects those that end and the errors of those that fail. */
function startLoad(clients) {
  const [rollouts, failures] = [[], []];
  let [sent, stopped] = [0, false];
  const running = Array.from({ length: clients }, async () => {
    while (!stopped) {
      try {
        rollouts.push(await rollout(sent++));
      } catch (error) {
        failures.push(error.message);
        await sleep(1000);
      }
    }
  });
  const stop = () => {
    stopped = true;
    return Promise.all(running);
  };
  return { rollouts, failures, stop };
}

const isAlive = (group) => {
  try {
    return process.kill(-group, 0);
  } catch {
    return false;
  }
};

/** Kills only the API process of an engine that has sequences, and returns the number of its process group. */
async function killBusyEngine() {
  const { address } = await until(async () => (await workers()).find(({ running }) => running > 0));
  const worker = server.logs.find(({ msg, port }) => msg === 'worker ready' && address.endsWith(`:${port}`));
  const { enginePid } = server.logs.find(({ pid, enginePid }) => pid === worker.pid && enginePid);
  process.kill(enginePid, 'SIGKILL');
  return enginePid;
}

t.test(`${UPDATES} updates under load, with one engine killed`, async (t) => {
  await trainer('push', { number: 0 });
  const { rollouts, failures, stop } = startLoad(4);
  t.teardown(stop);
  let killed;
  for (let number = 1; number <= UPDATES; number++) {
    if (number === 6) killed = await killBusyEngine();
    // Its successor must have caught up, and take the last updates too.
    if (number === UPDATES - 3) {
      const bothServe = async () => (await workers()).filter(({ is_healthy }) => is_healthy).length === 2;
      await until(bothServe, { timeout: 600_000, interval: 500 });
    }
    await trainer('push', { number });
    // An engine samples nothing while it loads, so updates with no gap between them could leave a version unused.
    await until(() => rollouts.flat().some(({ version }) => version === `v${number}`), { timeout: 300_000 });
  }
  const serving = { condition: 'serving', weight_version: `v${UPDATES}` };
  t.has(await workers(), [serving, serving], 'both serve the last version');
  await stop();
  t.strictSame(failures, [], `none of ${rollouts.length} rollouts fails`);
  t.notOk(isAlive(killed), 'nothing is left of the killed engine');
  const metrics = await (await http.send('/metrics')).text();
  t.match(metrics, /^tokenwire_gateway_failovers_total\S* [1-9]/m, 'its sequences moved');
  t.ok(
    rollouts.every((spans) => spans.flatMap(({ logprobs }) => logprobs).length === 24),
    'every token is in a span',
  );
  const crossing = rollouts.filter((spans) => spans.length > 1).length;
  t.ok(crossing >= UPDATES / 4, `${crossing} rollouts ran across an update`);

  const spans = rollouts.flat();
  const gapUnder = async (number, some) => {
    const wanted = await trainer('score', { number, spans: some.map(({ read }) => read) });
    return largestGap(
      some.flatMap(({ logprobs }) => logprobs),
      wanted.flat(),
    );
  };
  const labelled = (label) => spans.filter(({ version }) => version === label);
  for (const label of new Set(spans.map(({ version }) => version))) {
    const gap = await gapUnder(Number(label.slice(1)), labelled(label));
    t.ok(gap < TOLERANCE, `the ${labelled(label).length} spans of ${label} are transformers' (largest gap ${gap})`);
  }
  const last = labelled(`v${UPDATES}`);
  t.ok((await gapUnder(UPDATES - 1, last)) > 10 * TOLERANCE, 'a label that was off by one would show');
});
