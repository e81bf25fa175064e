// Placement, memory and traffic on the real CUDA provider. No kernel runs, so nothing here says that a result is right.
import assert from 'node:assert/strict';
import t from 'tap';
import { copyBytes } from '#worker/ground/onnx/host-memory.js';
import { Session } from '#worker/ground/onnx/session.js';
import { OutOfMemory } from '#worker/ground/out-of-memory.js';
import { Runner } from '#worker/model/runner.js';
import { generatedAdapter } from '#worker/model/self-check/generated-model.js';
import { packAdapter } from '#worker/model/weights/adapter-packing.js';
import { WeightLoader } from '#worker/model/weights/loader.js';
import { sampling, tokens } from '../support/engine-client.js';
import { startWorker } from '../support/processes.js';
import { shapedCheckpoint } from '../support/shaped-checkpoint.js';
import { freeDrafts } from '../support/simulated-engine.js';
import { tinyCheckpoint } from '../support/tiny-checkpoint.js';
import { cost, counts, cudaModel, leaveFree } from './stand-ins.js';

const GIB = 2 ** 30;
const folder = shapedCheckpoint('tiny');
const row = (settings) => ({
  sampling: sampling(settings),
  seed: { low: 1, high: 0 },
  choiceIndex: 0,
  position: 0,
  outputLength: 0,
});
const blocksFor = (length) => [...Array(Math.ceil(length / 256)).keys()];
const decode = (model, rows, length = 300, settings = {}) =>
  model.run([], Array(rows).fill({ blocks: blocksFor(length), start: length - 1, tokens: [7], row: row(settings) }));
const prefill = (model, length, start = 0) =>
  model.run([], [{ blocks: blocksFor(start + length), start, tokens: tokens(1, length) }]);

const load = (folder, { config }, { layout }) => new WeightLoader({ kind: 'base', config, layout }).load({ folder });

async function opened(t, ...given) {
  const parts = await cudaModel(...given);
  t.teardown(() => {
    leaveFree(80 * GIB);
    parts.model.close();
  });
  return parts;
}

t.test('every architecture has all its nodes on the GPU, in both 16-bit types', async (t) => {
  for (const [index, architecture] of ['llama', 'mistral', 'qwen2', 'qwen3', 'smollm3', 'gemma3'].entries()) {
    const stored = index % 2 ? 'float16' : 'bfloat16';
    const checkpoint = tinyCheckpoint({ architecture, tied: index > 2, config: { head_dim: 64 } });
    // A session with a node on the CPU cannot be created.
    const { model, spec } = await cudaModel(checkpoint, { stored, kvMemory: 2 ** 24 });
    t.equal(spec.operators.precision, stored);
    t.match(
      cost(() => prefill(model, 100)),
      { bytesToHost: 0, bytesOnDevice: 0 },
      architecture,
    );
    model.close();
  }
  t.match(counts(), { allocated: 0, devices: 0b10 }, 'all memory is back, and no thread has opened the other GPU');
});

for (const architecture of ['granitemoe', 'qwen3_moe', 'qwen3_5_moe']) {
  t.test(`${architecture} stays on the GPU, decodes in one graph, and its memory stays flat`, async (t) => {
    const config = { head_dim: 64, max_position_embeddings: 4096, norm_topk_prob: false };
    const checkpoint = tinyCheckpoint({ architecture, dtype: 'BF16', config });
    const options = { gpuMemoryUtilization: 0.1, maxNumSeqs: 32, adapters: { count: 1, rank: 8 } };
    const { model } = await opened(t, checkpoint, options);
    const { allocated } = counts();
    t.ok(allocated <= 7 * GIB && allocated > 6.9 * GIB, `${allocated / GIB} GiB`);
    t.match(
      cost(() => prefill(model, 2048)),
      { bytesToHost: 0, captures: 0 },
      'no route leaves unless it is asked for',
    );
    t.match(
      cost(() => decode(model, 32)),
      { captures: 1, capturedHostCopies: 0 },
    );
    const plain = cost(() => decode(model, 32));
    t.match(plain, { captures: 0, graphLaunches: 1 });
    const span = { blocks: [0, 1], start: 299, tokens: [7], row: row(), routed: true };
    const routed = cost(() => model.run([], Array(32).fill(span)));
    // Two layers, each with 32 × 3 choices in room for 128.
    t.match(routed, { captures: 0, graphLaunches: 1, bytesToHost: plain.bytesToHost + 2 * 128 * 4 });
    const copied = cost(() => prefill(model, 10)).bytesOnDevice;
    t.ok(copied < 2 ** 14, `no pool of states is copied: ${copied} bytes`);
    for (const rows of [1, 5, 17, 32]) decode(model, rows, 100 * rows);
    t.equal(counts().allocated, allocated);
  });
}

t.test('the cache takes what is left of the share, and memory then stays flat', async (t) => {
  const { model } = await opened(t, folder, { gpuMemoryUtilization: 0.5 });
  const { allocated } = counts();
  // 1 GiB is set aside for what the libraries take unseen.
  t.ok(allocated <= 39 * GIB && allocated > 38.9 * GIB, `${allocated / GIB} GiB`);
  const settings = [
    {},
    { topK: 50, topP: 0.9, logprobs: 20 },
    { topP: 0.9 },
    { topK: 100_000 },
    { allowedTokenIds: [1] },
  ];
  const sizes = Array.from({ length: 256 }, (_, at) => at + 1);
  for (const rows of [...sizes, ...sizes.toReversed()]) decode(model, rows, 1 + 150 * rows, settings[rows % 5]);
  for (const length of [2, 100, 1000, 2048]) prefill(model, length, 30_000);
  t.equal(counts().allocated, allocated);
});

t.test('a decode step is one graph launch, and its traffic does not grow with the vocabulary', async (t) => {
  const costs = [];
  for (const vocab_size of [20_000, 151_936]) {
    const { model } = await cudaModel(shapedCheckpoint('tiny', { config: { vocab_size } }), { kvMemory: GIB });
    t.match(
      cost(() => decode(model, 256)),
      { captures: 1, capturedHostCopies: 0 },
    );
    const sampler = t.capture(Session.prototype, 'run', Session.prototype.run);
    costs.push(cost(() => decode(model, 256)));
    t.equal(sampler().length, 1, 'only the sampler is given inputs');
    sampler.restore();
    model.close();
  }
  const [small, { bytesToDevice, bytesToHost, bytesOnDevice, graphLaunches, captures }] = costs;
  t.same([graphLaunches, captures], [1, 0]);
  t.match(small, { bytesToDevice, bytesToHost, bytesOnDevice });
  t.ok(bytesToDevice + bytesToHost < 256 * 200, `${(bytesToDevice + bytesToHost) / 256} bytes a row`);
});

t.test('prefills are never captured or replayed, and make no cuDNN plan', async (t) => {
  const { model } = await opened(t, folder, { kvMemory: GIB });
  decode(model, 3);
  for (const length of [40, 40, 40, 40, 41, 2000]) {
    const { launches, ...rest } = cost(() => prefill(model, length));
    t.ok(launches > 10);
    t.match(rest, { captures: 0, graphLaunches: 0, plans: 0, bytesToHost: 0 });
  }
  t.match(
    cost(() => decode(model, 4, 1000)),
    { captures: 0, graphLaunches: 1 },
    'another step of the same bucket',
  );
});

t.test('--enforce-eager captures nothing, and still makes one plan for a bucket', async (t) => {
  const { model } = await opened(t, folder, { kvMemory: GIB, enforceEager: true });
  t.match(
    cost(() => decode(model, 5)),
    { captures: 0, graphLaunches: 0 },
  );
  for (const rows of [5, 6, 7, 8])
    t.match(
      cost(() => decode(model, rows, 100 * rows)),
      { graphLaunches: 0, plans: 0 },
    );
});

t.test('an update overwrites the weights that graphs have captured, and takes no memory', async (t) => {
  const holds = t.capture(Session.prototype, 'hold', Session.prototype.hold);
  const [first, next] = [1, 2].map((seed) => tinyCheckpoint({ seed, dtype: 'BF16', config: { head_dim: 64 } }));
  const { model, spec } = await opened(t, first, { kvMemory: GIB });
  decode(model, 2);
  const name = 'model.embed_tokens.weight';
  const captured = holds().at(-1).args[0][name].data;
  const start = (address) => {
    const bytes = new Uint8Array(64);
    copyBytes(bytes, address, bytes.length);
    return bytes;
  };
  const packed = await load(next, spec, model);
  const expected = start(packed.tensors[name].data);
  t.notSame(start(captured), expected);
  leaveFree(0);
  t.match(
    cost(() => model.setWeights(packed)),
    { allocated: 0 },
  );
  t.same(start(captured), expected);
  t.match(
    cost(() => decode(model, 2)),
    { captures: 0, graphLaunches: 1 },
  );

  model.sleep();
  model.wake(() => ({ blocks: 8 }));
  t.same(start(holds().at(-1).args[0][name].data), expected, 'and they are what a wake brings back');
});

t.test('frozen weights have a place of their own, replay no graph, and leave nothing behind', async (t) => {
  const { model } = await opened(t, folder, { kvMemory: GIB });
  const freeze = () => model.addFrozen('digest', model.copyWeights());
  decode(model, 2);
  const { allocated } = counts();
  leaveFree(model.weightBytes / 2);
  assert.throws(freeze, OutOfMemory);
  t.equal(counts().allocated, allocated);
  leaveFree(80 * GIB);
  const taken = cost(freeze).allocated;
  t.ok(taken > 0.9 * model.weightBytes, `${taken} bytes`);
  model.changeFrozen(new Map([['old', 'digest']]), () => false);
  const step = () => model.run([], [{ frozen: 'old', blocks: [0], start: 9, tokens: [7], row: row() }]);
  t.match(cost(step), { captures: 0, graphLaunches: 0 });
  t.equal(cost(() => model.changeFrozen(new Map(), () => true)).allocated, -taken);
  t.match(
    cost(() => decode(model, 2)),
    { captures: 0, graphLaunches: 1 },
  );
});

t.test('a probe borrows the place of the serving weights, and gives it back, awake or asleep', async (t) => {
  const holds = t.capture(Session.prototype, 'hold', Session.prototype.hold);
  const [first, next] = [1, 2].map((seed) => tinyCheckpoint({ seed, dtype: 'BF16', config: { head_dim: 64 } }));
  const { model, spec } = await opened(t, first, { kvMemory: GIB });
  decode(model, 2);
  const name = 'model.embed_tokens.weight';
  const start = ({ data }) => {
    const bytes = new Uint8Array(64);
    copyBytes(bytes, data, bytes.length);
    return bytes;
  };
  const [held] = holds().at(-1).args;
  const serving = start(held[name]);
  const weights = await load(next, spec, model);
  // No kernel runs, so the logits mean nothing. What counts is what lay on the device.
  const read = [];
  t.capture(Runner.prototype, 'run', () => {
    read.push(start(holds().at(-1).args[0][name]));
    return [];
  });
  const { allocated } = counts();
  model.probe(tokens(1, 2), { weights });
  t.same(holds().at(-1).args[0], held, 'graphs find the weights and the cache where they captured them');
  t.same([start(held[name]), counts().allocated], [serving, allocated]);

  model.sleep();
  leaveFree(2 ** 20);
  assert.throws(() => model.probe(tokens(1, 2), { weights }), OutOfMemory);
  leaveFree(80 * GIB);
  model.probe(tokens(1, 2), { weights });
  t.equal(counts().allocated, 0, 'it sleeps on');
  t.same(read, Array(2).fill(start(weights.tensors[name])));
  model.wake(() => ({ blocks: 8 }));
  t.same(start(holds().at(-1).args[0][name]), serving);
});

t.test('sleep frees everything, and a wake that finds too little can be tried again', async (t) => {
  const { model, sizes } = await opened(t, folder);
  const wake = () => model.wake(() => sizes);
  decode(model, 2);
  const { allocated } = counts();
  model.sleep();
  t.equal(counts().allocated, 0);
  for (const free of [2 ** 20, GIB, 30 * GIB]) {
    leaveFree(free);
    assert.throws(wake, OutOfMemory);
    t.equal(counts().allocated, 0);
  }
  leaveFree(80 * GIB);
  wake();
  t.equal(counts().allocated, allocated);
  t.match(
    cost(() => decode(model, 2)),
    { captures: 1 },
    'the old graph had the old addresses',
  );
});

t.test('a step that runs out of memory is split, and the engine goes on', async (t) => {
  const { engine } = await opened(t, folder, { kvMemory: GIB, maxNumSeqs: 2 });
  leaveFree(0);
  // Far more than the arena has been grown for.
  const client = engine({ prefillTokens: 40_000 });
  const record = await client.generate({ promptIds: tokens(1, 40_000), maxTokens: 3 });
  t.same([record.tokenIds, record.error], [[1, 1, 1], undefined]);
  t.match(client.warnings[0], /ran out of memory/);
});

t.test('drafts take no more memory, and their logits stay on the GPU', async (t) => {
  const { engine, spec } = await opened(t, folder, { gpuMemoryUtilization: 0.1 });
  const client = engine({ drafter: freeDrafts(256) });
  const before = counts();
  // The stand-in always draws token 1, so every guess is right.
  const records = await Promise.all([1, 2, 3].map((id) => client.generate({ promptIds: [id], maxTokens: 100 })));
  for (const { tokenIds } of records) t.same(tokenIds, Array(100).fill(1));
  const { acceptedTokens, proposedTokens } = client.counters;
  t.ok(acceptedTokens > 150 && acceptedTokens === proposedTokens, `${acceptedTokens} of ${proposedTokens}`);
  const { allocated, bytesToHost, bytesOnDevice } = counts();
  t.equal(allocated, before.allocated);
  t.ok(bytesToHost - before.bytesToHost < 300 * 100, `${bytesToHost - before.bytesToHost} bytes to the host`);
  t.ok(bytesOnDevice - before.bytesOnDevice >= acceptedTokens * 4 * spec.config.vocabSize, 'rows move on the device');
});

t.test('too little memory at start-up is named', async (t) => {
  await t.rejects(
    cudaModel(folder, { gpuMemoryUtilization: 0.02, maxModelLen: 40_000 }),
    /raise --gpu-memory-utilization/,
  );
  await t.rejects(cudaModel(folder, { kvMemory: 100 * GIB }), /cuda:1 has too little free memory/);
  t.equal(counts().allocated, 0);
});

t.test('a worker whose device computes nothing does not serve', async (t) => {
  const flags = ['--model', tinyCheckpoint(), '--device', 'cuda', '--ort-library', process.env.CUDA_ORT_LIBRARY];
  await t.rejects(startWorker(flags), /exited with 1 .*cuda:0 does not agree with the CPU on: prefill/s);
});

t.test('adapters keep all nodes on the GPU and a step at one graph, and a load writes only its slot', async (t) => {
  const limits = { count: 4, rank: 16 };
  const { model, spec } = await opened(t, folder, { adapters: limits, stored: 'bfloat16', kvMemory: 2 ** 28 });
  const adapter = packAdapter(model.layout, generatedAdapter(spec.config, 1, 4));
  decode(model, 4);
  const { allocated } = counts();
  const bytes = Object.values(adapter.tensors).reduce((sum, { shape: [rows, width] }) => sum + 2 * rows * width, 0);
  t.equal(cost(() => model.adapters.take(adapter, [])).bytesToDevice, bytes);
  const span = { slot: 1, blocks: [0, 1], start: 299, tokens: [7], row: row() };
  t.match(
    cost(() => model.run([], Array(4).fill(span))),
    { graphLaunches: 1 },
  );
  t.equal(counts().allocated, allocated);
});
