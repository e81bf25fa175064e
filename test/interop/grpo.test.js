// The GRPO example, for two steps on a tiny checkpoint.
import { fileURLToPath } from 'node:url';
import t from 'tap';
import { temporaryFolder, tinyCheckpoint } from '../support/tiny-checkpoint.js';
import { startPython } from './python.js';
import { serve } from './server.js';

const script = fileURLToPath(new URL('../../examples/grpo/train.py', import.meta.url));

t.test('two steps of GRPO', async (t) => {
  const model = tinyCheckpoint({ dtype: 'BF16', tied: true });
  const root = temporaryFolder();
  const { url, client } = await serve(t, model, '--weights-root', root);
  const probe = () => client.completions.create({ prompt: 'Good day', max_tokens: 0, echo: true, logprobs: 0 });
  const before = await probe();

  const flags = ['--url', url, '--model', model, '--weights-root', root, '--steps', 2, '--learning-rate', 0.01];
  const { exited, output } = startPython(t, [script, ...flags]);
  t.equal(await exited, 0, 'the example succeeds', { output: output() });

  const steps = output()
    .match(/\{"step".*\}/g)
    .map((line) => JSON.parse(line));
  t.strictSame(
    steps.map(({ step }) => step),
    [0, 1],
  );
  t.ok(
    steps.every((step) => step.logprob_gap < 1e-3),
    "the trainer's logprobs are ours, before and after an update",
  );

  const after = await probe();
  const score = (reply) => reply.choices[0].logprobs.token_logprobs[1];
  t.equal(after.metadata.weight_version, 'step-2');
  t.ok(Math.abs(score(after) - score(before)) > 0.01, 'the served weights have moved by far more than the tolerance');
});
