/**
 * The engine's parts on the real CUDA provider, over stand-in.c. A worker's self-check rightly fails there, so tests
 * start below it.
 */
import { readModelConfig } from '#worker/architectures/config.js';
import { BlockCache } from '#worker/backends/engine/block-cache.js';
import { startModel } from '#worker/backends/engine/start-model.js';
import { openDevice } from '#worker/devices/devices.js';
import { loadLibrary } from '#worker/ground/onnx/c-api.js';
import { Runtime } from '#worker/ground/onnx/runtime.js';
import { Session } from '#worker/ground/onnx/session.js';
import { inProcessEngine } from '../support/simulated-engine.js';

const library = loadLibrary('libcudart.so.13');
const readCounts = library.func('void stand_in_counts(void *)');
export const leaveFree = library.func('void stand_in_leave_free(size_t)');
export const skipCopiesOver = library.func('void stand_in_skip_copies_over(size_t)');

const counterNames = [
  ...['allocated', 'bytesToDevice', 'bytesToHost', 'bytesOnDevice', 'launches', 'waits', 'captures', 'graphLaunches'],
  ...['capturedHostCopies', 'plans', 'devices'],
];

export function counts() {
  const values = new BigInt64Array(counterNames.length);
  readCounts(values);
  return Object.fromEntries(counterNames.map((name, at) => [name, Number(values[at])]));
}

/** How much each counter has grown by the end of the work. */
export function cost(work) {
  const before = counts();
  work();
  return Object.fromEntries(Object.entries(counts()).map(([name, value]) => [name, value - before[name]]));
}

// No kernel computes anything, so the sampler is told that it drew token 1, with certainty.
const { run } = Session.prototype;
Session.prototype.run = function (inputs, outputs, graphId) {
  run.call(this, inputs, outputs, graphId);
  if (!outputs.total) return;
  for (const [name, { data }] of Object.entries(outputs)) data.fill(name === 'token' ? 1n : Number(name === 'total'));
};

export const runtime = new Runtime({ ortLibrary: process.env.CUDA_ORT_LIBRARY, threads: 1 });
process.once('exit', () => runtime.close());

/** `options` are the worker's. `engine()` gives a client of a new engine on this model. */
export async function cudaModel(folder, { device: choice = 'cuda:1', stored = 'bfloat16', ...options } = {}) {
  const { device } = openDevice(runtime, choice);
  const spec = { adapters: options.adapters, config: readModelConfig(folder), ...device.operators(stored, {}) };
  const { model, sizes } = startModel(runtime, device, spec, { folder, ...options });
  const engine = (limits) =>
    inProcessEngine({ ...sizes, cache: new BlockCache(sizes.blocks, 256, sizes.states), runner: model, ...limits });
  return { model, sizes, device, spec, engine };
}
