/** What an adapter of rank 16 on every projection costs: in rollouts, and to replace. */
import { appendFileSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { resolveModel } from '#worker/ground/hub/resolve-model.js';
import { httpClient } from '../support/http-client.js';
import { tinyAdapter } from '../support/tiny-adapter.js';
import { temporaryFolder } from '../support/tiny-checkpoint.js';
import { drive } from './client.js';
import { alternate, contestants } from './contestants.js';
import { completionBodies, WARM_UP, WORKLOADS } from './workloads.js';

export async function adapterCost({ model, rounds }, results) {
  const [root, source] = [temporaryFolder(), await resolveModel(model)];
  const tokenwire = [
    { name: 'base', value: '' },
    { name: 'adapter', value: `--enable-lora --weights-root ${root}` },
  ];
  const [base, adapted] = await Promise.all(contestants({ model, tokenwire }).map(({ start }) => start()));
  const client = httpClient(adapted.url);
  const time = async (contestant, path, body) => {
    const start = performance.now();
    await client.ok(path, body);
    results.add('replacement', contestant, { Seconds: (performance.now() - start) / 1000 });
  };
  const adapter = (seed) => {
    const { folder } = tinyAdapter(source, { seed, rank: 16, gain: 0.01, folder: join(root, 'adapter') });
    // As with the full weights below, the trainer's own write is on the disk before the clock starts.
    appendFileSync(join(folder, 'adapter_model.safetensors'), '', { flush: true });
    return { lora_name: 'policy', lora_path: folder };
  };
  const weights = readFileSync(join(source, 'model.safetensors'));
  for (const seed of [-1, 0]) await client.ok('/load_lora_adapter', adapter(seed));
  for (let round = 1; round <= rounds; round++) {
    weights[weights.length - 4]++;
    writeFileSync(join(root, 'model.safetensors'), weights, { flush: true });
    await time('base', '/update_weights', { weight_dir: root });
    await time('adapter', '/load_lora_adapter', adapter(round));
  }

  const servers = [base, { ...adapted, model: 'policy' }];
  const run = (server, workload) => drive(server, '/v1/completions', completionBodies(workload), { stream: false });
  for (const server of servers) await run(server, WARM_UP);
  for (const server of alternate(servers, rounds)) {
    const { tokens, seconds } = await run(server, WORKLOADS.rollout);
    results.add('rollout', server.name, { 'Output tokens/s': tokens / seconds });
  }
  results.compare(['adapter']);
}
