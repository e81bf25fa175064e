import koffi from 'koffi';
import t from 'tap';
import { v1 } from '#proto/contract.js';
import { readModelConfig } from '#worker/checkpoint/config.js';
import { embeddingName, openWeights } from '#worker/checkpoint/weights.js';
import { FloatLayers } from '#worker/model/layers.js';
import { modelGraph } from '#worker/model/model-graph.js';
import { Runner } from '#worker/model/runner.js';
import { Cpu } from '#worker/onnx/cpu.js';
import { Runtime } from '#worker/onnx/runtime.js';
import { largestGap, localEngine, tokens } from '../../support/engine-client.js';
import { inProcessEngine } from '../../support/simulated-engine.js';
import { tinyCheckpoint } from '../../support/tiny-checkpoint.js';

const settings = { seed: 42, temperature: 0.9, topP: 0.95, repetitionPenalty: 1.2, frequencyPenalty: 0.2 };
const request = { promptIds: tokens(0, 300), maxTokens: 40, ...settings };
const crowd = Array.from({ length: 31 }, (_, seed) => ({
  promptIds: [...request.promptIds.slice(0, (seed % 3) * 50), ...tokens(seed + 1, 1 + 9 * seed)],
  maxTokens: 5 + ((seed * 7) % 50),
  topK: seed % 4,
  seed,
}));

function assertReplay(t, record, expected, message) {
  t.same(record.tokenIds, expected.tokenIds, message);
  t.ok(largestGap(record.logprobs, expected.logprobs.slice(-record.logprobs.length)) < 1e-4);
}

for (const architecture of ['llama', 'qwen2', 'qwen3']) {
  t.test(`a seeded request on ${architecture} gives the same IDs wherever it runs`, async (t) => {
    const folder = tinyCheckpoint({ architecture, tied: architecture === 'qwen2', dtype: 'BF16' });
    const [client, other] = await Promise.all([localEngine(folder), localEngine(folder, { maxNumSeqs: 3 })]);
    t.teardown(() => Promise.all([client.target.close(), other.target.close()]));

    const alone = await client.generate(request);
    t.match(alone, { cachedTokens: 0, tokenIds: { length: 40 }, finishReason: v1.FinishReason.FINISH_REASON_LENGTH });
    const warm = await client.generate(request);
    t.equal(warm.cachedTokens, 299);
    assertReplay(t, warm, alone, 'on a cache hit');

    for (const engine of [client, other]) {
      await engine.target.flushCache();
      const records = await Promise.all(crowd.toSpliced(20, 0, request).map((each) => engine.generate(each)));
      assertReplay(t, records[20], alone, `among 31 others in ${engine.target.slots} slots`);
    }
    const resumed = await other.generate({ ...request, cacheSalt: 'new', outputIds: alone.tokenIds.slice(0, 17) });
    assertReplay(t, resumed, alone, 'continued on another worker');

    const choices = await Promise.all(client.submit({ ...request, choices: 4 }).map(({ done }) => done));
    assertReplay(t, choices[0], alone, 'as the first of four choices');
    t.equal(new Set(choices.map(({ tokenIds }) => String(tokenIds))).size, 4);
  });
}

t.test('prompt scores are the logprobs of generation, the same on a cache hit, up to the last position', async (t) => {
  const client = await localEngine(tinyCheckpoint());
  t.teardown(() => client.target.close());
  const promptIds = tokens(1, 200);
  const generated = await client.generate({ promptIds, maxTokens: 312, logprobs: 3 });
  const scoring = { promptIds: [...promptIds, ...generated.tokenIds], maxTokens: 0, promptLogprobs: 3 };

  const part = await client.generate({ ...scoring, scoreFrom: 200 });
  t.match(part, { tokenIds: { length: 0 }, cachedTokens: 199, finishReason: v1.FinishReason.FINISH_REASON_LENGTH });
  t.ok(largestGap(part.scores, generated.logprobs) < 1e-4);
  const best = (tops) => tops.flatMap(({ logprobs }) => logprobs);
  t.ok(largestGap(best(part.scoreTops), best(generated.topLogprobs)) < 1e-4);
  t.same(
    part.ranks.map((rank) => (rank <= 3 ? rank : 0)),
    part.scoreTops.map((top, at) => top.tokenIds.indexOf(generated.tokenIds[at]) + 1),
  );

  const warm = await client.generate({ ...scoring, scoreFrom: 1 });
  const cold = await client.generate({ ...scoring, scoreFrom: 1, cacheSalt: 'new' });
  t.equal(warm.scores.length, 511);
  t.same(warm.scores, cold.scores);
  t.match(await client.generate({ promptIds: [5], maxTokens: 0, scoreFrom: 1 }), { scores: { length: 0 } });
});

t.test('NaN in a slot, fresh or recycled, reaches no other sequence', async (t) => {
  const folder = tinyCheckpoint();
  const reference = await localEngine(folder);
  t.teardown(() => reference.target.close());
  const poison = 255;
  const allowedTokenIds = [...Array(poison).keys()];
  const healthy = [request, ...crowd.slice(0, 8)].map((each) => ({ ...each, allowedTokenIds }));
  const expected = await Promise.all(healthy.map((each) => reference.generate(each)));

  const config = readModelConfig(folder);
  const weights = openWeights(folder, config);
  const embedding = weights.get(embeddingName);
  const rowBytes = config.hiddenSize * 4;
  const fill = (bytes) => {
    embedding.fill(bytes);
    bytes.fill(0xff, poison * rowBytes, (poison + 1) * rowBytes);
  };
  weights.set(embeddingName, { ...embedding, fill });
  class DirtyCpu extends Cpu {
    allocate(bytes) {
      const address = super.allocate(bytes);
      new Uint8Array(koffi.view(address, bytes)).fill(0xff);
      return address;
    }
  }
  const runtime = new Runtime({ threads: 1 });
  const spec = { config, precision: 'float32', capacity: 512 };
  const runner = new Runner(
    runtime,
    new DirtyCpu(),
    spec,
    4,
    runtime.createSession(modelGraph(new FloatLayers(spec, weights))),
  );
  const client = inProcessEngine({ runner, chunkTokens: 70 });

  const poisoned = (scoreFrom) => client.generate({ promptIds: request.promptIds.with(3, poison), scoreFrom });
  const runs = healthy.map((each, index) => Promise.all([poisoned(index % 2 || undefined), client.generate(each)]));
  for (const [index, [failed, record]] of (await Promise.all(runs)).entries()) {
    t.match(failed, { tokenIds: { length: 0 }, error: { code: v1.ErrorCode.ERROR_CODE_INTERNAL, message: /NaN/ } });
    assertReplay(t, record, expected[index], 'beside and after a sequence that failed');
  }
});
