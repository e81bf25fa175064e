/** The cases of pip-package.test.js for replay and distillation. They share its Python process. */
import { tinyCheckpoint } from '../support/tiny-checkpoint.js';
import { sameLogprobs, serveFromHere } from './server.js';

const agrees = (t, { found, wanted }, message) => sameLogprobs(t, found, wanted, message);

/** The server of `both` must still have its starting weights. */
export function distillationCases(t, python, both) {
  t.test("a teacher's scores are transformers'", async (t) => {
    for (const [rank, label] of [
      [0, ['default', null]],
      [4, ['wise', 'default']],
    ]) {
      const report = await python('teacher_scores', { ...both, rank });
      agrees(t, report, 'of its own tokens, the best ones and candidates');
      t.strictSame([report.labels, report.padding], [[label, label], '-inf']);
    }
  });

  t.test('the example that distils', async (t) => {
    const teacher = tinyCheckpoint({ seed: 77, config: { max_position_embeddings: 1024 } });
    const { url } = await serveFromHere(t, teacher);
    const { losses, first } = await python('distil_example', { ...both, teacher, teacher_url: url });
    sameLogprobs(t, [losses[0]], [first], "its loss is transformers' KL");
    t.ok(losses.at(-1) < 0.9 * losses[0], `which falls: ${losses}`);
  });
}

export function replayCases(t, python) {
  t.test('replayed experts give the loss and the gradients of routing by hand', async (t) => {
    for (const [family, ...setup] of [
      ['granitemoe'],
      ['granitemoe', 'checkpoints', 'reentrant'],
      ['qwen3_moe', 'checkpoints', 'peft'],
      ['qwen3_5_moe_text', 'wrappers'],
      ['deepseek_v2'],
    ]) {
      const report = await python('replayed_training', { family, setup });
      agrees(t, report, `${family} ${setup}: two batches, and then the second without replay`);
      t.ok(Math.abs(report.found[1] - report.found[2]) > 0.01, 'which differs');
      t.ok(report.gradient_gap < 1e-5 && report.router_gradient > 0.1, 'gradients', report);
    }
    t.match(await python('replay_refusals', {}), {
      dense: /no blocks of experts/,
      no_topk: /cannot be replayed/,
      layers: /3 layers/,
      k: /2 experts, not 1/,
      expert: /expert 8/,
      positions: /\[2, 5\]/,
      transposed: /\[6, 2\]/,
    });
  });

  t.test('a logprob under a mask is that of a softmax over the mask', async (t) => {
    for (const seed of [1, 2, 3]) agrees(t, await python('masked_logprobs', { seed }), 'with its gradient');
  });
}
