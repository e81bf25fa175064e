// `node test/bench/generated.js SHAPE` serves a generated checkpoint and measures it through HTTP. It needs no network
// and no compiler. TOKENWIRE_* variables choose the device and the rest.
import { httpClient } from '../support/http-client.js';
import { startServe } from '../support/processes.js';
import { SHAPES, shapedCheckpoint } from '../support/shaped-checkpoint.js';
import { drive } from './client.js';
import { Results } from './results.js';
import { completionBodies, WORKLOADS } from './workloads.js';

const shape = process.argv[2];
if (!Object.hasOwn(SHAPES, shape)) {
  console.error(`Name one of the shapes ${Object.keys(SHAPES).join(', ')}.`);
  process.exit(2);
}
const model = shapedCheckpoint(shape);
const results = new Results();
const timed = async (name, work) => {
  const start = performance.now();
  const result = await work();
  results.add(name, shape, { Seconds: (performance.now() - start) / 1000 });
  return result;
};

const server = await timed('start', () => startServe(['--model', model]));
console.log(server.logs.find(({ msg }) => msg === 'engine ready'));
const { single, batch, rollout, agent } = WORKLOADS;
for (const [name, workload] of Object.entries({
  single,
  batch,
  rollout,
  agent,
  'rollout × 8': { ...rollout, prompts: 32 },
})) {
  // The first round captures the graphs.
  for (const round of ['first', 'warm']) {
    const { tokens, seconds } = await drive({ url: server.url }, '/v1/completions', completionBodies(workload), {
      stream: false,
    });
    results.add(name, round, { 'Output tokens/s': tokens / seconds });
  }
}
for (const path of ['/sleep', '/wake_up']) await timed(path, () => httpClient(server.url).ok(path, {}));
console.log(`\n${results.toMarkdown()}`);
process.exit(0);
