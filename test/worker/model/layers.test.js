import t from 'tap';
import { FloatLayers } from '#worker/model/layers.js';
import { Runtime } from '#worker/onnx/runtime.js';
import { column, hostTensor } from '#worker/onnx/tensor.js';
import { largestGap, localEngine, tokens } from '../../support/engine-client.js';
import { tinyCheckpoint } from '../../support/tiny-checkpoint.js';

const request = { promptIds: tokens(0, 90), maxTokens: 40, seed: 3, scoreFrom: 1 };
const meanGap = (a, b) => a.reduce((sum, value, at) => sum + Math.abs(value - b[at]), 0) / a.length;

for (const [architecture, config] of [
  // Widths that the rotation's blocks do not divide, and enough layers for one to stay in float32.
  ['llama', { hidden_size: 72, intermediate_size: 100, num_hidden_layers: 5, attention_bias: true, mlp_bias: true }],
  ['qwen3', { vocab_size: 25_000, tie_word_embeddings: true }],
]) {
  t.test(`int8 ${architecture} stays near float32, and its numbers do not depend on the batch`, async (t) => {
    const folder = tinyCheckpoint({ architecture, config, dtype: 'BF16' });
    const [exact, quantized] = await Promise.all([localEngine(folder), localEngine(folder, { quantize: 'int8' })]);
    t.teardown(() => Promise.all([exact.target.close(), quantized.target.close()]));

    const alone = await quantized.generate(request);
    const gap = meanGap(alone.scores, (await exact.generate(request)).scores);
    t.ok(gap > 1e-4 && gap < 0.1, `mean gap ${gap}`);

    const others = Array.from({ length: 12 }, (_, seed) => ({
      promptIds: tokens(seed + 1, 9 * seed + 1),
      maxTokens: 5 * seed,
    }));
    const records = await Promise.all(others.toSpliced(7, 0, request).map((each) => quantized.generate(each)));
    t.same(records[7].tokenIds, alone.tokenIds);
    t.ok(largestGap(records[7].logprobs, alone.logprobs) < 1e-5);
  });
}

t.test('a product that is computed in pieces puts each output in its place', async (t) => {
  const outputs = 25_000;
  const values = Float32Array.from({ length: outputs }, (_, row) => row);
  const weight = { type: 'float32', shape: [outputs, 1], fill: (bytes) => bytes.set(new Uint8Array(values.buffer)) };
  const layers = new FloatLayers({ precision: 'float32' }, new Map([['wide.weight', weight]]));
  const { graph } = layers;
  graph.output('y', 'float32', layers.project(graph.input('x', 'float32'), ['wide']));
  const y = hostTensor(new Float32Array(2 * outputs), [2, outputs]);
  new Runtime({ threads: 1 }).createSession(graph).run({ x: column([1, -2]) }, { y });
  t.equal(largestGap(y.data, [...values, ...values.map((value) => -2 * value)]), 0);
});
