// Cases of pip-package.test.js: pushes by delta.
import { join } from 'node:path';
import { httpClient } from '../support/http-client.js';
import { environmentFolder } from './python.js';
import { sameLogprobs } from './server.js';

/** `keyless` is the URL of a server for SkyRL's client, which sends no key. */
export function deltaCases(t, python, { server, model, keyless }) {
  t.test('the client sends what has changed, and else all', async (t) => {
    const { scores, 'fewer tensors': fewer, ...cases } = await python('pushes_by_delta', { server, model });
    sameLogprobs(t, scores.found, scores.wanted, 'three deltas');
    t.match(fewer, { status: 400 });
    const [DELTA, INDEX, WHOLE] = [
      'delta-00000.safetensors',
      'model.safetensors.index.json',
      'model-00000.safetensors',
    ];
    const sent = Object.entries(cases).map(([name, { sent }]) => [name, sent.map(([file]) => file)]);
    t.strictSame(Object.fromEntries(sent), {
      first: [WHOLE],
      step: [DELTA, INDEX],
      'no step': [INDEX],
      'next step': [DELTA, INDEX],
      "after another's push": [DELTA, INDEX, WHOLE],
      'under its label': [DELTA, INDEX, WHOLE],
      'another type': [WHOLE],
      'after a failure': [WHOLE],
      'turned off': [WHOLE],
      'no room': [WHOLE],
      'all changed': [DELTA, INDEX],
      'after that': [WHOLE],
    });
    for (const [name, { same }] of Object.entries(cases)) t.ok(same, `${name}: the bits of a whole push`);
    t.ok(cases.step.sent[0][1] < cases.first.sent[0][1] / 20);
  });

  t.test("SkyRL's deltas", async (t) => {
    const where = { package: environmentFolder('broadcasters'), folder: join(server.weights_root, 'skyrl') };
    const rounds = await python('skyrl_deltas', { ...where, url: keyless, model });
    for (const { found, wanted } of rounds) sameLogprobs(t, found, wanted, 'a round');
    t.equal((await httpClient(keyless).ok('/weight_info')).weight_version, '3');
  });
}
