// What is expected comes from the same model without drafts. scheduler.test.js has drafts among pauses and updates.
import assert from 'node:assert/strict';
import { setImmediate as turn } from 'node:timers/promises';
import fc from 'fast-check';
import t from 'tap';
import { v1 } from '#proto/contract.js';
import { readModelConfig } from '#worker/architectures/config.js';
import { Drafter } from '#worker/backends/engine/drafts/drafter.js';
import { planDrafts } from '#worker/backends/engine/drafts/plan-drafts.js';
import { startModel } from '#worker/backends/engine/start-model.js';
import { Cpu } from '#worker/devices/cpu/cpu.js';
import { openSource } from '#worker/ground/checkpoint/source.js';
import { Runtime } from '#worker/ground/onnx/runtime.js';
import { OutOfMemory } from '#worker/ground/out-of-memory.js';
import { generatedAdapter } from '#worker/model/self-check/generated-model.js';
import { packAdapter } from '#worker/model/weights/adapter-packing.js';
import { openWeights } from '#worker/model/weights/base.js';
import { packWeights } from '#worker/model/weights/packing.js';
import { orders, sampling, tokens } from '../../../support/engine-client.js';
import { cpuOperators } from '../../../support/real-engine.js';
import { freeDrafts, inProcessEngine, SimulatedRunner } from '../../../support/simulated-engine.js';
import { tinyCheckpoint } from '../../../support/tiny-checkpoint.js';

const runtime = new Runtime({ threads: 1 });
const packed = (model, folder) =>
  packWeights(model.layout, openWeights(openSource({ folder }), readModelConfig(folder)));

function start(t, folder, { quantize, adapters } = {}) {
  const spec = { config: readModelConfig(folder), operators: cpuOperators({ quantize }), adapters };
  const started = startModel(runtime, new Cpu(), spec, { folder, maxModelLen: 256, kvMemory: 2 ** 22 });
  t.teardown(() => started.model.close());
  return started;
}

/** Like a grammar, it can only go forward, and so must never be shown a token that is not the output's. */
function constraintOf({ source }) {
  let seen = [];
  const restrict = (outputIds) => {
    assert.deepEqual(outputIds.slice(0, seen.length), seen);
    seen = [...outputIds];
    const [length, last] = [seen.length, seen.at(-1) ?? 0];
    const mask = Uint32Array.of(length % 7 === 0 ? 2 : 0b1111 ^ (1 << (last % 8)), ...Array(7).fill(0));
    return { mask, bias: new Map([[length % 4, 0.5]]), complete: length === 50 };
  };
  return {
    next: source === 'at once' ? restrict : (outputIds) => turn().then(() => restrict(outputIds)),
    dispose() {},
  };
}

const optional = (record) => fc.option(fc.constantFrom(...record), { nil: {}, freq: 2 });
const request = fc
  .tuple(
    fc.record({
      promptIds: fc.constantFrom(1, 40, 63, 64, 120).map((length) => tokens(0, length, 4)),
      seed: fc.nat(3),
      choices: fc.integer({ min: 1, max: 3 }),
      maxTokens: fc.integer({ min: 1, max: 80 }),
      temperature: fc.constantFrom(0, 0.3, 1),
      adapter: fc.constantFrom('', '', 'tuned'),
      tokensPerUpdate: fc.constantFrom(1, 32),
    }),
    optional([{ allowedTokenIds: [0, 1, 2] }, { forcedTokenIds: tokens(0, 20, 4) }]),
    optional([{ repetitionPenalty: 1.2 }, { frequencyPenalty: 0.05, presencePenalty: 0.3 }]),
    optional([{ stopTokenIds: [2, 7], minTokens: 25 }]),
    optional(['at once', 'later'].map((source) => ({ grammar: new v1.Grammar({ source }) }))),
    optional([
      { logprobs: 3, givenTokenIds: [1, 9], topP: 0.9, columns: ['raw_logprobs', 'tempered_logprobs', 'loss_mask'] },
      { topK: 3, columns: ['sampling_mask', 'sampling_logprobs', 'sampling_mask_logprobs'] },
    ]),
  )
  .map((parts) => Object.assign({}, ...parts));

for (const [architecture, proposer] of [
  ['llama', 'the int8 copy'],
  ['granitemoe', 'the look-up'],
]) {
  t.test(`drafts from ${proposer} change no bit of any column on ${architecture}`, async (t) => {
    const { model } = start(t, tinyCheckpoint({ architecture, dtype: 'BF16' }), { adapters: { count: 1, rank: 4 } });
    const { config, routes } = model.program;
    model.adapters.take(packAdapter(model.layout, generatedAdapter(config, 1, 4)), []);
    const coarse = architecture === 'llama' && model.planCoarse() ? model : undefined;
    const prepare = ({ grammar, sequences }) =>
      grammar ? Promise.resolve(sequences.map(() => constraintOf(grammar))) : undefined;
    const seen = { acceptedTokens: 0, rejected: 0 };

    async function play(requests, blocks, drafter) {
      const client = inProcessEngine({
        runner: model,
        blocks,
        blockSize: 64,
        prepare,
        drafter,
        prefillTokens: 256,
      });
      client.target.apply(orders({ adapters: [{ name: 'tuned', digest: 'd', version: '1' }] }), false);
      const routed = routes.length > 0 ? ['routed_experts'] : [];
      const asked = requests.map((each) => ({ ...each, columns: [...(each.columns ?? []), ...routed] }));
      const first = await Promise.all(asked.flatMap((each) => client.submit(each)).map(({ done }) => done));
      // This reads what the drafted steps have left in the cache.
      const next = await client.generate({
        ...asked[0],
        choices: undefined,
        promptIds: [...asked[0].promptIds, ...first[0].tokenIds, 1],
        maxTokens: 3,
      });
      client.scheduler.audit();
      seen.acceptedTokens += client.counters.acceptedTokens;
      seen.rejected += client.counters.proposedTokens - client.counters.acceptedTokens;
      return [...first, next].map(({ done, cachedTokens, ...record }) => record);
    }

    const property = fc.asyncProperty(
      fc.array(request, { minLength: 1, maxLength: 3 }),
      fc.constantFrom(4, 40),
      async (requests, blocks) =>
        assert.deepEqual(await play(requests, blocks, freeDrafts(64, coarse)), await play(requests, 40)),
    );
    await fc.assert(property, { seed: 1, numRuns: 6, endOnFailure: true });
    t.ok(seen.acceptedTokens > 150 && seen.rejected > 150, JSON.stringify(seen));
  });
}

t.test(
  'the copy is the model of --quantize int8, also after an update to another type and after a sleep',
  async (t) => {
    const config = { hidden_size: 72, intermediate_size: 100, vocab_size: 259 };
    const folders = ['BF16', 'F32', 'F16'].map((dtype, seed) => tinyCheckpoint({ dtype, seed, config, tied: true }));
    const [{ model, sizes }, { model: quantized }] = [start(t, folders[0]), start(t, folders[0], { quantize: 'int8' })];
    const row = {
      sampling: sampling({ logprobs: 5 }),
      seed: { low: 1, high: 0 },
      choiceIndex: 0,
      position: 30,
      outputLength: 0,
    };
    const tasks = [{ blocks: [0], start: 0, tokens: tokens(1, 30), row }];
    model.planCoarse();
    for (const folder of folders) {
      for (const each of [model, quantized]) each.setWeights(packed(each, folder));
      t.notOk(model.prepareCoarse(0), 'it is made a piece at a time');
      if (folder === folders[2]) {
        model.sleep();
        model.wake(() => sizes);
      }
      t.ok(model.prepareCoarse(Infinity));
      t.same(model.runCoarse(tasks), quantized.run([], tasks));
      t.notSame(model.run([], tasks), quantized.run([], tasks));
    }
  },
);

t.test('logits that a probe has overwritten are not drawn from', async (t) => {
  const { model } = start(t, tinyCheckpoint());
  model.planCoarse();
  const asked = { promptIds: tokens(1, 10), maxTokens: 40 };
  const [plain, client] = [undefined, freeDrafts(64, model)].map((drafter) =>
    inProcessEngine({ runner: model, blocks: 2, blockSize: 64, drafter }),
  );
  const { logprobs } = await plain.generate(asked);
  const record = client.submit(asked);
  for (; !record.finishReason; await turn()) model.probe(tokens(2, 40), {});
  t.same(record.logprobs, logprobs);
  t.ok(client.counters.proposedTokens > 0);
});

t.test('a hybrid has no drafts, and a small model no copy', async (t) => {
  const planned = (architecture, options = {}) => {
    const { model, sizes } = start(t, tinyCheckpoint({ architecture }));
    return planDrafts(model, new Cpu(), sizes, options);
  };
  t.strictSame(planned('llama'), { blockSize: 64, coarse: undefined, copyBytes: 0 });
  t.equal(planned('llama', { disableDrafts: true }), undefined);
  t.equal(planned('qwen3_5_moe'), undefined);
});

/** Groups on a simulated engine, where a third of all guesses are right, and a step of so many rows takes `ms`. */
async function simulated(ms, { choices = 1, maxTokens = 1000, ...fields } = {}) {
  const time = { now: 0 };
  const runner = new SimulatedRunner(64);
  runner.run = (copies, tasks) => {
    time.now += ms(tasks.length, tasks.flatMap(({ draft = [] }) => draft).length);
    return SimulatedRunner.prototype.run.call(runner, copies, tasks);
  };
  const drafter = new Drafter({ blockSize: 64, clock: () => time.now });
  const client = inProcessEngine({ runner, drafter, blockSize: 64, sequences: 32 });
  await Promise.all(client.submit({ promptIds: [1], choices, maxTokens, ...fields }).map(({ done }) => done));
  return { ms: time.now, ...client.counters, client };
}

t.test('drafts are made only where they pay', async (t) => {
  // Two guesses, each right a third of the time, would give 1 + 1/3 + 1/9 tokens a step.
  t.ok((await simulated(() => 1)).ms < 1000 / 1.3, 'where rows are free');
  t.ok((await simulated((sequences, drafted) => sequences + drafted)).ms < 1000 * 1.02, 'where none is');
  const { ms } = await simulated((_, drafted) => (drafted > 0 ? 2 : 1));
  t.ok(ms < 1000 * 1.02, `where only plain steps are replayed: ${ms}`);
  t.equal((await simulated(() => 1, { choices: 17, maxTokens: 50 })).proposedTokens, 0, 'never in a full batch');
});

t.test('a step whose drafts do not fit in memory runs without them', async (t) => {
  const { client, outputTokens } = await simulated(
    (_, drafted) => {
      if (drafted > 0) throw new OutOfMemory('No room.');
      return 1;
    },
    { maxTokens: 100 },
  );
  t.same([outputTokens, client.warnings], [100, []]);
});

t.test('a sample is drafted from its siblings, and never from another prompt or salt', async (t) => {
  const { model } = start(t, tinyCheckpoint());
  const forcedTokenIds = Array.from({ length: 40 }, (_, at) => 10 + at);
  const client = inProcessEngine({ runner: model, blocks: 8, blockSize: 64, drafter: freeDrafts(64) });
  const proposed = async (fields) => {
    await client.generate({ promptIds: [1], forcedTokenIds, maxTokens: 40, ...fields });
    return client.counters.proposedTokens;
  };
  t.same([await proposed(), await proposed({ cacheSalt: 'other' }), await proposed({ promptIds: [2] })], [0, 0, 0]);
  await proposed({ seed: 1 });
  t.ok(client.counters.acceptedTokens > 20);
});
