// A sequence alone is the reference here. test/interop/mixtures.test.js compares that with transformers.
import assert from 'node:assert/strict';
import { setImmediate as turn } from 'node:timers/promises';
import fc from 'fast-check';
import t from 'tap';
import { Runtime } from '#worker/ground/onnx/runtime.js';
import { ABORTED, localEngine, orders, tokens } from '../../../support/engine-client.js';
import { cpuOperators, realModel } from '../../../support/real-engine.js';
import { inProcessEngine } from '../../../support/simulated-engine.js';
import { tinyCheckpoint } from '../../../support/tiny-checkpoint.js';

const runtime = new Runtime({ threads: 1 });
const ROUTED = { columns: ['routed_experts'] };
const maxTokens = 70;
const prompts = [1, 63, 64, 65, 150].flatMap((shared, seed) => [
  tokens(0, shared),
  [...tokens(0, shared), ...tokens(seed + 1, 1 + 6 * seed)],
]);

const schedule = fc.record({
  blocks: fc.constantFrom(5, 6, 7, 40),
  sequences: fc.integer({ min: 4, max: 20 }),
  prefillTokens: fc.integer({ min: 1, max: 200 }),
  requests: fc.array(
    fc.record({
      seed: fc.nat(prompts.length - 1),
      // How much of the sample is there already, and whether as output, as after a failover, or as a later turn's prompt.
      given: fc.oneof(fc.nat(5), fc.nat(maxTokens - 1), fc.constant(maxTokens)),
      as: fc.constantFrom('output', 'prompt'),
      routed: fc.constantFrom(true, true, false),
      start: fc.oneof(fc.constant(0), fc.nat(250)),
      turns: fc.nat(6),
    }),
    { minLength: 8, maxLength: 14, size: 'max' },
  ),
});

for (const architecture of ['granitemoe', 'qwen3_5_moe']) {
  t.test(`${architecture} gives each position's row once, under any schedule`, async (t) => {
    const { runner, program } = realModel(runtime, tinyCheckpoint({ architecture }), { context: 256 });
    const width = program.config.layers * program.routes[0].perToken;
    const states = architecture === 'granitemoe' ? 0 : 32;
    const newEngine = (limits) =>
      inProcessEngine({ runner, states, blockSize: program.operators.blockSize, ...limits });
    const expected = [];
    for (const [seed, promptIds] of prompts.entries()) {
      expected.push(
        await newEngine({ blocks: 4, prefillTokens: 256 }).generate({ promptIds, seed, maxTokens, ...ROUTED }),
      );
      t.equal(expected[seed].routedExperts.length, (promptIds.length + maxTokens - 1) * width);
    }

    const seen = { preemptions: 0, cachedRows: 0 };
    async function play({ requests, ...limits }) {
      const client = newEngine(limits);
      const checks = [];
      for (const { seed, given, as, routed, start, turns } of requests) {
        const { tokenIds, routedExperts } = expected[seed];
        const head = tokenIds.slice(0, given);
        const inputRowsFrom = Math.min(start, prompts[seed].length + given);
        const fields =
          as === 'output'
            ? { promptIds: prompts[seed], outputIds: head, maxTokens }
            : { promptIds: [...prompts[seed], ...head], maxTokens: maxTokens - given };
        const record = client.submit({ ...fields, seed, inputRowsFrom, ...(routed && ROUTED) });
        checks.push(async () => {
          await record.done;
          assert.deepEqual(record.routedExperts ?? [], routed ? routedExperts.slice(inputRowsFrom * width) : []);
          if (routed) seen.cachedRows += Math.max(record.cachedTokens - inputRowsFrom, 0);
        });
        for (let count = 0; count < turns; count++) await turn();
      }
      for (const check of checks) await check();
      seen.preemptions += client.scheduler.cacheStatus().preemptions;
    }
    await fc.assert(fc.asyncProperty(schedule, play), { seed: 1, numRuns: 12, endOnFailure: true });
    t.ok(seen.preemptions > 3 && seen.cachedRows > 1000, JSON.stringify(seen));
  });
}

t.test('across an update, a row is that of the weights that first computed it', async (t) => {
  const config = { max_position_embeddings: 4096 };
  const [first, next] = [1, 2].map((seed) => tinyCheckpoint({ architecture: 'granitemoe', config, seed }));
  const client = await localEngine(first);
  const backend = client.target;
  t.teardown(() => backend.close());
  const serve = (name) => backend.apply(orders({ weightVersion: name || 'default', checkpointDigest: name }));
  const promptIds = tokens(1, 50);

  await backend.stage('next', next);
  const record = client.submit({ promptIds, maxTokens: 4000, ...ROUTED });
  await client.until(() => record.tokenIds.length > 3);
  await serve('next');
  await client.until(() => record.versions.at(-3) === 'next');
  await backend.end([record.attempt], ABORTED);
  await record.done;

  const whole = { promptIds: [...promptIds, ...record.tokenIds], maxTokens: 0, ...ROUTED };
  const { routedExperts: after } = await client.generate(whole);
  await backend.stage('', first);
  await serve('');
  const { routedExperts: before } = await client.generate(whole);
  // A row has two layers, with three experts each.
  const switched = (promptIds.length - 1 + record.versions.indexOf('next')) * 6;
  t.same(record.routedExperts, [...before.slice(0, switched), ...after.slice(switched)]);
  t.notSame(before.slice(0, switched), after.slice(0, switched));
});

t.test('of equal logits, the lower expert comes first', async (t) => {
  // All of a router's rows are the same, but for the fifth.
  const edit = (tensor) => {
    if (!tensor.name.includes('.router.')) return tensor;
    return { ...tensor, values: tensor.values.map((_, at, all) => (at >> 6 === 4 ? -1 : 1) * all[at % 64]) };
  };
  const folder = tinyCheckpoint({ architecture: 'granitemoe', edit });
  for (const operators of ['auto', 'typescript']) {
    const { runner } = realModel(runtime, folder, { operators: cpuOperators({ operators }) });
    const client = inProcessEngine({ runner, blocks: 1, blockSize: 64 });
    const { routedExperts } = await client.generate({ promptIds: tokens(1, 20), maxTokens: 0, ...ROUTED });
    t.same([...new Set(routedExperts.join('').match(/.../g))].sort(), ['012', '401']);
  }
});
