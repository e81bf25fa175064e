// What a GPU would pay for each decode step. Arrays are on the host, and addresses on the device.
import t from 'tap';
import { Runtime } from '#worker/ground/onnx/runtime.js';
import { Session } from '#worker/ground/onnx/session.js';
import { sampling } from '../../support/engine-client.js';
import { realModel } from '../../support/real-engine.js';
import { tinyCheckpoint } from '../../support/tiny-checkpoint.js';

const runtime = new Runtime({ threads: 1 });
const rows = 8;

function decodeStep(t, vocabSize, position, settings) {
  const folder = tinyCheckpoint({ tied: true, config: { vocab_size: vocabSize } });
  const { runner } = realModel(runtime, folder, { context: position + 1, blocks: 64 });
  const { run } = Session.prototype;
  const runs = t.capture(Session.prototype, 'run', run);
  const row = { sampling: sampling(settings), seed: { low: 1, high: 0 }, choiceIndex: 0, position, outputLength: 0 };
  const blocks = [...Array(Math.ceil((position + 1) / 64)).keys()];
  runner.run([], Array(rows).fill({ blocks, start: position, tokens: [1], row }));
  const calls = runs();
  runs.restore();
  const tensors = calls.flatMap(({ args }) => args.slice(0, 2).flatMap(Object.values));
  return { runs: calls.length, bytes: tensors.reduce((sum, { data }) => sum + (data.byteLength ?? 0), 0) };
}

for (const [name, settings, runs] of [
  ['plain sampling', {}, 2],
  ['filters and top logprobs', { topP: 0.95, topK: 50, minP: 0.01, logprobs: 5 }, 4],
]) {
  t.test(`a decode step with ${name} costs the same for any vocabulary, and a number for each block`, async (t) => {
    const small = decodeStep(t, 1024, 10, settings);
    t.equal(small.runs, runs);
    t.ok(small.bytes < 1000 * rows, `${small.bytes / rows} bytes a row`);
    t.same(decodeStep(t, 1024, 4000, settings), { runs, bytes: small.bytes + rows * 62 * 4 });
    t.same(decodeStep(t, 50_000, 10, settings), small);
  });
}
