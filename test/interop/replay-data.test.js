// Each trainer's own code reads sampling masks and routed experts, and finds what transformers computes.
import t from 'tap';
import { tokens } from '../support/engine-client.js';
import { localFleet } from '../support/local-fleet.js';
import { tinyCheckpoint } from '../support/tiny-checkpoint.js';
import { environmentFolder, pythonModule, TRL_FOLDER } from './python.js';
import { sameLogprobs } from './server.js';

const model = tinyCheckpoint({ architecture: 'qwen3_moe' });
const readers = pythonModule(t, 'replay_readers');
const verifiers = pythonModule(t, 'verifiers_client', 'verifiers');
const fleet = await localFleet(t, model);
const flags = { returnSamplingMask: true, enableReturnRoutedExperts: true, servedModelName: [model] };
const { url } = await fleet.gateway(flags);
await readers('use', { packages: environmentFolder('decoders') });

const prompt = tokens(1, 20);
const policy = { temperature: 0.8, top_k: 30, top_p: 0.6 };
const sampling = { ...policy, seed: 1, max_tokens: 8 };
const sorted = (ids) => ids.toSorted((a, b) => a - b);
const supportOf = (logprobs) => Object.keys(logprobs).map(Number);

for (const [name, given, fields] of [
  ['vllm', {}, ['routes']],
  ['skyrl', { package: environmentFolder('broadcasters') }, ['routes', 'masks', 'logprobs', 'mask_logprobs']],
  ['miles', { package: environmentFolder('broadcasters'), shape: [2, 3] }, ['routes']],
  ['trl', { package: TRL_FOLDER }, ['masks', 'logprobs']],
  ['trl_async', { package: TRL_FOLDER }, ['masks', 'logprobs']],
]) {
  t.test(name, async (t) => {
    const read = await readers(name, { url, prompt, sampling, ...given });
    const { routes, logprobs } = await readers('reference', { model, ids: [...prompt, ...read.ids], ...policy });
    const rows = logprobs.slice(prompt.length - 1, -1);
    const checks = {
      routes: () => t.strictSame(read.routes, routes, 'routed experts'),
      masks: () => t.strictSame(read.masks.map(sorted), rows.map(supportOf), 'masks'),
      logprobs: () =>
        sameLogprobs(
          t,
          read.logprobs,
          read.ids.map((id, at) => rows[at][id]),
          'logprobs',
        ),
      mask_logprobs: () => {
        const expected = read.masks.flatMap((mask, at) => mask.map((id) => rows[at][id]));
        sameLogprobs(t, read.mask_logprobs.flat(), expected, "the masks' logprobs");
      },
    };
    for (const field of fields) checks[field]();
  });
}

t.test('verifiers, for prime-rl', async (t) => {
  const { url } = await fleet.gateway({ ...flags, routedExpertsFormat: 'prime-rl' });
  const read = await verifiers('episode', { url, model, questions: ['Hi'], sampling });
  const { routes, logprobs } = await readers('reference', { model, ids: read.ids, ...policy });
  // It repeats a row for the last token.
  t.strictSame(read.routes.slice(0, -1), routes);
  t.strictSame(read.masks.slice(-8).map(sorted), logprobs.slice(-9, -1).map(supportOf));
});
