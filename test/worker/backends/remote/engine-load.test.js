import t from 'tap';
import { engineFleet } from '../../../support/engine-fleet.js';
import { until } from '../../../support/processes.js';

const soon = (condition) => until(condition, { interval: 2 });

t.test('two replicas take 20 updates under load, and one is killed', async (t) => {
  const fleet = await engineFleet(t, ['vllm', 'incremental sglang'], { watchMs: 200 });
  const [doomed] = fleet.engines;
  for (const engine of fleet.engines) engine.stepMs = 40;
  const results = [];
  let going = true;
  // A grammar cannot move to another engine, so there is none until the kill.
  let kinds = [{}];
  const agent = async (index) => {
    // The prompts change, since six fixed ones would all be routed to one engine in 1 of 64 runs.
    for (let round = 0; going; round++) {
      const fields = { prompt: [20 + index, 11 + (round % 200), 12], max_tokens: 12, ...kinds[index % kinds.length] };
      results.push(await fleet.rollout(fields).done);
    }
  };
  const agents = Array.from({ length: 6 }, (_, index) => agent(index));
  for (let step = 1; step <= 20; step++) {
    await soon(() => fleet.engines.some(({ running }) => running.size > 0));
    if (step === 10) {
      await soon(() => doomed.running.size > 0);
      doomed.stop();
      await fleet.workers[0].server.failure;
      kinds = [{}, { regex: 'a+' }, { presence_penalty: 1 }];
    }
    t.equal((await fleet.update(String(step))).status, 200, `update ${step}`);
  }
  going = false;
  await Promise.all(agents);
  t.same(
    results.filter(({ error }) => error),
    [],
  );
  const ids = Array.from({ length: 12 }, (_, position) => 13 + position);
  t.same(
    results.map(({ ids, logprobs }) => ({ ids, logprobs })),
    results.map((result) => ({ ids, logprobs: fleet.rescored(result) })),
  );
  t.ok(results.filter(({ versions }) => new Set(versions).size > 1).length >= 6, 'rollouts met updates');
  t.same(
    fleet.engines.flatMap(({ abuses }) => abuses),
    [],
  );
});
