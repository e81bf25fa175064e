/** How long a weight update takes, beside a cold start. */
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { resolveModel } from '#worker/ground/hub/resolve-model.js';
import { httpClient } from '../support/http-client.js';
import { startServe } from '../support/processes.js';
import { temporaryFolder } from '../support/tiny-checkpoint.js';
import { alternate } from './contestants.js';

async function seconds(work) {
  const start = performance.now();
  const result = await work();
  return [(performance.now() - start) / 1000, result];
}

export async function weightUpdate({ model, rounds, baseline }, results) {
  const folder = temporaryFolder();
  const weights = readFileSync(join(await resolveModel(model), 'model.safetensors'));
  const builds = [['Tokenwire'], ...(baseline ? [['baseline', baseline]] : [])];
  for (const [build, main] of alternate(builds, rounds)) {
    const flags = ['--model', model, '--weights-root', folder, '--checkpoint-dir', temporaryFolder()];
    const [cold, server] = await seconds(() => startServe(flags, { main }));
    results.add('cold start', build, { Seconds: cold });
    const client = httpClient(server.url);
    const update = async (name) => {
      // The low bits of one value: enough for another digest.
      weights[weights.length - 4]++;
      writeFileSync(join(folder, 'model.safetensors'), weights);
      const [taken] = await seconds(() => client.ok('/update_weights', { weight_dir: folder }));
      results.add(name, build, { Seconds: taken });
    };
    await update('update');
    await client.send('/v1/completions', { prompt: 'x', n: 32, max_tokens: 4000, ignore_eos: true, stream: true });
    await update('update beside 32 sequences');
    await server.stop();
  }
  results.compare(['Tokenwire']);
}
