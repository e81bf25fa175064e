// What a GPU would pay for each decode step. Arrays are on the host, and addresses on the device.
import t from 'tap';
import { readModelConfig } from '#worker/checkpoint/config.js';
import { openWeights } from '#worker/checkpoint/weights.js';
import { FloatLayers } from '#worker/model/layers.js';
import { modelGraph } from '#worker/model/model-graph.js';
import { Runner } from '#worker/model/runner.js';
import { Cpu } from '#worker/onnx/cpu.js';
import { Runtime, Session } from '#worker/onnx/runtime.js';
import { sampling } from '../../support/engine-client.js';
import { tinyCheckpoint } from '../../support/tiny-checkpoint.js';

const runtime = new Runtime({ threads: 1 });
const rows = 8;

function decodeStep(t, vocabSize, position, settings) {
  const folder = tinyCheckpoint({ tied: true, config: { vocab_size: vocabSize } });
  const spec = { config: readModelConfig(folder), precision: 'float32', capacity: position + 1 };
  const model = runtime.createSession(modelGraph(new FloatLayers(spec, openWeights(folder, spec.config))));
  const runner = new Runner(runtime, new Cpu(), spec, rows, model);
  const { run } = Session.prototype;
  const runs = t.capture(Session.prototype, 'run', run);
  const row = { sampling: sampling(settings), seed: { low: 1, high: 0 }, choiceIndex: 0, position };
  runner.decode(Array(rows).fill({ tokenId: 1, position, row }));
  const calls = runs();
  runs.restore();
  const tensors = calls.flatMap(({ args }) => args.flatMap(Object.values));
  return { runs: calls.length, bytes: tensors.reduce((sum, { data }) => sum + (data.byteLength ?? 0), 0) };
}

for (const [name, settings, runs] of [
  ['plain sampling', {}, 2],
  ['filters and top logprobs', { topP: 0.95, topK: 50, minP: 0.01, logprobs: 5 }, 4],
]) {
  t.test(`a decode step with ${name} costs the same for any vocabulary and context`, async (t) => {
    const small = decodeStep(t, 1024, 10, settings);
    t.equal(small.runs, runs);
    t.ok(small.bytes < 1000 * rows, `${small.bytes / rows} bytes a row`);
    t.same(decodeStep(t, 1024, 4000, settings), small);
    t.same(decodeStep(t, 50_000, 10, settings), small);
  });
}
