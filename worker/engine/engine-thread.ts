// The body of the engine thread: builds the engine, then obeys the main thread between steps.
import { type MessagePort, parentPort, workerData } from 'node:worker_threads';
import { v1 } from '../../proto/contract.js';
import { readModelConfig } from '../checkpoint/config.js';
import { openWeights } from '../checkpoint/weights.js';
import { createConstraints } from '../constraints/constraints.js';
import { selfCheck } from '../doctor/self-check.js';
import { loadModel } from '../model/loader.js';
import { Runner } from '../model/runner.js';
import { openDevice } from '../onnx/devices.js';
import { Runtime } from '../onnx/runtime.js';
import { Refusal } from '../refusal.js';
import { Engine } from './engine.js';
import { type Call, type Commands, type Notice, pulseMs, type ThreadData } from './messages.js';
import { plan } from './plan.js';
import { Scheduler } from './scheduler.js';
import { StagedWeights } from './staged-weights.js';

const port = parentPort as MessagePort;
const tell = (notice: Notice) => port.postMessage(notice);
const { options, pulse }: ThreadData = workerData;

const config = readModelConfig(options.folder);
const weights = openWeights(options.folder, config);
const runtime = new Runtime({ ortLibrary: options.ortLibrary, threads: options.threads });
// This also runs after an exception, and the process would crash at its exit without it.
process.once('exit', () => runtime.close());
const { device, reason } = openDevice(runtime, options.device);
const { spec, limits, kvMemory } = plan(options, config, weights, device);
if (device.gpu !== undefined) {
  const failed = selfCheck(runtime, device, spec).filter(({ passed }) => !passed);
  const names = failed.map(({ name }) => name).join(', ');
  if (names) throw new Error(`${device.name} does not agree with the CPU on: ${names}. Run \`tokenwire doctor\`.`);
}

const load = (folder: string) => loadModel(runtime, device.gpu, spec, folder);
const constraints = await createConstraints({ ...options, vocabSize: config.vocabSize });
const runner = new Runner(runtime, device, spec, limits.slots, await load(options.folder));
const staged = new StagedWeights(load);
const engine = new Engine({
  scheduler: new Scheduler(limits),
  runner,
  constraints,
  report: (report, counters) => tell({ kind: 'report', report, counters }),
});
let servingDigest = '';

const commands: Commands = {
  submit: (encoded) => engine.submit(v1.Submission.decode(encoded)),
  cancel: (attempts) => engine.cancel(attempts),
  abort: (attempts) => engine.abort(attempts),
  drain: () => engine.drain(),
  flushCache: () => engine.flushCache(),
  stage: (digest, folder) => (digest === servingDigest ? undefined : staged.stage(digest, folder)),
  apply(state) {
    const newWeights = state.checkpointDigest !== servingDigest;
    if (newWeights) {
      const model = staged.take(state.checkpointDigest);
      if (!model) throw new Refusal(`The checkpoint "${state.checkpointDigest}" is not staged.`);
      runner.replaceModel(model);
      servingDigest = state.checkpointDigest;
    }
    engine.apply(state, newWeights);
  },
  async close() {
    port.off('message', obey);
    engine.close();
    await Promise.all([staged.close(), constraints.close()]);
    runner.close();
    device.close();
    // A plug-in may have left a timer or a socket open. This ends only the thread.
    process.exit(0);
  },
};

/** An error that nobody waits for ends the thread. */
async function obey({ id, name, parameters }: Call): Promise<void> {
  try {
    await (commands[name] as (...values: unknown[]) => unknown)(...parameters);
    if (id !== undefined) tell({ kind: 'reply', id });
  } catch (error) {
    if (id === undefined) throw error;
    tell({ kind: 'reply', id, error: { message: (error as Error).message, refusal: error instanceof Refusal } });
  }
}

port.on('message', obey);
const beat = () => Atomics.store(pulse, 0, process.hrtime.bigint());
beat();
setInterval(beat, pulseMs);
const { slots } = limits;
const sizes = { precision: spec.quantize ?? spec.precision, slots, maxModelLen: spec.capacity, kvMemory };
tell({ kind: 'ready', facts: { device: device.name, reason, onnxruntime: runtime.api.version, ...sizes } });
