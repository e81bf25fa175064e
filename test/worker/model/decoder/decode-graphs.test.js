// Replayed decode steps, with real results: the CPU's operators, behind a device and a session that behave as CUDA's do.

import assert from 'node:assert/strict';
import fc from 'fast-check';
import t from 'tap';
import { readModelConfig } from '#worker/architectures/config.js';
import { BlockCache } from '#worker/backends/engine/block-cache.js';
import { Cpu } from '#worker/devices/cpu/cpu.js';
import { copyBytes } from '#worker/ground/onnx/host-memory.js';
import { Runtime } from '#worker/ground/onnx/runtime.js';
import { Session } from '#worker/ground/onnx/session.js';
import { OutOfMemory } from '#worker/ground/out-of-memory.js';
import { bucketOf } from '#worker/model/decoder/decode-graphs.js';
import { limitsOf } from '#worker/model/self-check/comparison.js';
import { selfCheck } from '#worker/model/self-check/self-check.js';
import { PlacedWeights } from '#worker/model/weights/placed-weights.js';
import { tokens } from '../../../support/engine-client.js';
import { cpuOperators, realModel } from '../../../support/real-engine.js';
import { inProcessEngine } from '../../../support/simulated-engine.js';
import { tinyCheckpoint } from '../../../support/tiny-checkpoint.js';

const runtime = new Runtime({ threads: 1 });

class ReplayingCpu extends Cpu {
  replays = true;
  upload = copyBytes;
  download = copyBytes;
}

// A replay sees the addresses of its capture, and host inputs as they then were. A failed capture leaves a bad graph.
const seen = { replays: 0, failCapture: false };
const { hold, run } = Session.prototype;
Object.assign(Session.prototype, {
  hold(...held) {
    this.lastHeld = held;
    hold.apply(this, held);
  },
  run(inputs, outputs, graphId) {
    if (graphId === undefined) return run.call(this, inputs, outputs);
    this.graphs ??= new Map();
    if (this.graphs.has(graphId)) return this.replay(graphId);
    this.graphs.set(graphId, undefined);
    if (seen.failCapture) {
      seen.failCapture = false;
      throw new OutOfMemory('during a capture');
    }
    this.graphs.set(graphId, structuredClone({ inputs, outputs, held: this.lastHeld }));
    // As in onnxruntime, the model runs before the capture, too.
    run.call(this, inputs, outputs);
    this.replay(graphId);
  },
  replay(graphId) {
    const { inputs, outputs, held } = this.graphs.get(graphId);
    const starts = new Int32Array(inputs.starts.shape[0]);
    copyBytes(starts, inputs.starts.data, starts.byteLength);
    const [longest, [, most, least]] = [Math.max(...starts) + 1, inputs.reach.data];
    assert(least <= longest && longest <= most, 'a step beyond the reach of its capture');
    hold.apply(this, held);
    run.call(this, inputs, outputs);
    hold.apply(this, this.lastHeld);
    seen.replays++;
  },
});

t.test('a bucket holds its step, and its bounds hold for every step in it', async (t) => {
  const steps = fc.integer({ min: 1, max: 70_000 }).chain((context) =>
    fc.integer({ min: 1, max: 3000 }).chain((sequences) => {
      const [spans, length] = [sequences, context].map((max) => fc.integer({ min: 1, max }));
      return fc.record({ limits: fc.constant({ context, sequences, blockSize: 256 }), spans, length });
    }),
  );
  const holds = ({ limits, spans, length }) => {
    const { rows, width, reach } = bucketOf(spans, Math.ceil(length / 256), limits);
    assert(spans <= rows && rows <= Math.min(2 * spans, limits.sequences));
    assert(reach[2] <= length && length <= reach[1] && reach[1] <= width * 256 && width * 256 < limits.context + 256);
  };
  t.doesNotThrow(() => fc.assert(fc.property(steps, holds), { seed: 1, numRuns: 5000 }));
  const limits = { context: 40_960, sequences: 256, blockSize: 256 };
  const distinct = (length, read) => new Set(Array.from({ length }, (_, at) => read(at + 1))).size;
  t.equal(
    distinct(256, (spans) => bucketOf(spans, 1, limits).rows),
    16,
  );
  t.equal(
    distinct(160, (blocks) => bucketOf(1, blocks, limits).width),
    7,
  );
});

t.test('padded and replayed steps give the bits of plain ones, also after a capture has failed', async (t) => {
  const folder = tinyCheckpoint({ architecture: 'qwen3_moe', config: { mlp_only_layers: [0], num_hidden_layers: 3 } });
  const play = async (device) => {
    const { runner } = realModel(runtime, folder, { device, blocks: 30 });
    const client = inProcessEngine({
      runner,
      cache: new BlockCache(30, 64),
      sequences: 32,
      prefillTokens: 100,
      pureDecode: true,
    });
    const requests = [1, 63, 200, 250].map((length, seed) => ({
      promptIds: tokens(seed, length),
      seed,
      choices: 5,
      columns: seed % 2 ? [] : ['routed_experts'],
      maxTokens: 30 + 40 * seed,
    }));
    const records = await Promise.all(requests.flatMap((each) => client.submit(each)).map(({ done }) => done));
    return records.map(({ tokenIds, logprobs, routedExperts }) => [tokenIds, logprobs, routedExperts]);
  };
  const expected = await play(new Cpu());
  seen.failCapture = true;
  t.same(await play(new ReplayingCpu()), expected);
  t.ok(seen.replays > 100 && !seen.failCapture);
});

const like = readModelConfig(tinyCheckpoint({ config: { vocab_size: 6000 }, shards: 0 }));
const check = (device, short) => selfCheck(runtime, device, cpuOperators(), like, { short }).results;
/** What would fail even in bfloat16. */
const grossFailures = (device) =>
  check(device, true).flatMap(({ name, mean, largest }) =>
    mean > limitsOf.bfloat16.mean || largest > limitsOf.bfloat16.largest ? name : [],
  );

t.test('the self-check passes through replays, an update and a wake', async (t) => {
  const results = check(new ReplayingCpu());
  const names = ['prefill', 'shared blocks', 'decode', 'graph replay', 'after an update', 'after a wake', 'sampling'];
  t.match(
    results,
    names.map((name) => ({ name, passed: true })),
  );
  t.ok(results.reduce((sum, { positions }) => sum + positions, 0) > 1000);
});

t.test("a capture does not advance a hybrid's state, and filler rows touch none", async (t) => {
  const hybrid = readModelConfig(tinyCheckpoint({ architecture: 'qwen3_5', shards: 0 }));
  for (const enforceEager of [false, true]) {
    const options = { short: true, withoutSampler: true, enforceEager };
    const { results } = selfCheck(runtime, new ReplayingCpu(), cpuOperators(), hybrid, options);
    t.match(results, Array(5).fill({ passed: true }));
  }
});

t.test('the short self-check finds weights that moved, inputs that did not, and a lost copy', async (t) => {
  const { replace } = PlacedWeights.prototype;
  const moving = t.capture(PlacedWeights.prototype, 'replace', function (packed) {
    replace.call(this, packed);
    if (packed) this.evict();
  });
  t.same(grossFailures(new ReplayingCpu()), ['after an update']);
  moving.restore();

  const stale = new ReplayingCpu();
  stale.upload = (to, from, bytes) => {
    // Only a step's inputs are a part of a larger array. Their first token stays as it was.
    if (from.buffer?.byteLength > bytes) copyBytes(to + 4n, from.subarray(4), bytes - 4);
    else copyBytes(to, from, bytes);
  };
  t.same(grossFailures(stale), ['graph replay', 'after an update']);

  const forgetful = new ReplayingCpu();
  forgetful.copyWithin = (buffers, ...rest) => Cpu.prototype.copyWithin(buffers.slice(1), ...rest);
  t.same(grossFailures(forgetful).slice(0, 2), ['shared blocks', 'decode']);
});
