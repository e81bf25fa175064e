import t from 'tap';
import { localEngine, tokens } from '../../../support/engine-client.js';
import { tinyCheckpoint } from '../../../support/tiny-checkpoint.js';

const request = { promptIds: tokens(0, 90), maxTokens: 40, seed: 3, scoreFrom: 1 };
const meanGap = (a, b) => a.reduce((sum, value, at) => sum + Math.abs(value - b[at]), 0) / a.length;

for (const [architecture, config] of [
  // Widths that the groups of weights do not divide.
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
    t.same(records[7].logprobs, alone.logprobs);
  });
}
