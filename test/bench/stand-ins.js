// Memory, traffic and host time on the real CUDA provider, over the stand-ins: `npm run bench:stand-ins -- [SHAPE]`.
import { EventEmitter, once } from 'node:events';
import { statSync } from 'node:fs';
import { cpus } from 'node:os';
import { MessageChannel } from 'node:worker_threads';
import { packReport } from '#worker/backends/engine/packed-report.js';
import { Session } from '#worker/ground/onnx/session.js';
import { counts, cudaModel, skipCopiesOver } from '../gpu/stand-ins.js';
import { tokens } from '../support/engine-client.js';
import { shapedCheckpoint } from '../support/shaped-checkpoint.js';
import { median } from './results.js';

const [shape = 'qwen3-8b'] = process.argv.slice(2);
const gibibytes = (bytes) => `${(bytes / 2 ** 30).toFixed(2)} GiB`;
const folder = shapedCheckpoint(shape, { zeros: true });
skipCopiesOver(2 ** 20);

const { sizes, engine } = await cudaModel(folder);
const started = counts().allocated;
console.log(`The checkpoint has ${gibibytes(statSync(`${folder}/model.safetensors`).size)}.`);
console.log(`Host memory while loading: ${gibibytes(1024 * process.resourceUsage().maxRSS)} at most.`);
console.log(
  `The cache has ${sizes.blocks * 256} tokens in ${gibibytes(sizes.kvMemory)}, of ${gibibytes(started)} in all.`,
);

// One sequence joins at each step, and later one leaves.
const ramp = engine();
const records = [];
for (let rows = 1; rows <= 256; rows++) {
  records.push(ramp.submit({ promptIds: [1], maxTokens: 600 }));
  await ramp.until(() => records.at(-1).tokenIds.length > 0);
}
await Promise.all(records.map(({ done }) => done));
console.log(`From 1 to 256 rows and back, device memory grew by ${counts().allocated - started} bytes.`);

let inRuntime = 0;
for (const name of ['run', 'replay']) {
  const method = Session.prototype[name];
  Session.prototype[name] = function (...given) {
    const start = performance.now();
    method.apply(this, given);
    inRuntime += performance.now() - start;
  };
}

// As in a worker, each step's report is posted to another thread. That thread's work is not timed.
const { port1, port2 } = new MessageChannel();
port2.close();
const steps = [];
const finished = new EventEmitter();
const client = engine({
  report(report, counters) {
    port1.postMessage({ kind: 'report', report: packReport(report), counters });
    if (report.updates.length === 256) steps.push({ time: performance.now(), inRuntime, ...counts() });
    if (steps.length === 900) finished.emit('done');
  },
});
// Sixteen groups, with every token streamed.
for (let seed = 0; seed < 16; seed++)
  client.submit({ promptIds: tokens(seed, 1000), seed, choices: 16, maxTokens: 1000 });
await once(finished, 'done');

const perStep = (name) => median(steps.slice(301).map((step, at) => step[name] - steps[300 + at][name]));
console.log(`A decode step at 256 rows takes ${perStep('time').toFixed(2)} ms on the host,`);
console.log(`  of which ${perStep('inRuntime').toFixed(2)} ms are calls to onnxruntime.`);
for (const name of ['graphLaunches', 'launches', 'waits', 'bytesToDevice', 'bytesToHost', 'bytesOnDevice']) {
  console.log(`  ${name}: ${perStep(name)}`);
}
console.log(`${cpus()[0].model}, Node ${process.versions.node}`);
process.exit(0);
