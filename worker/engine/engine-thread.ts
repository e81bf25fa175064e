// The body of the engine thread: builds the engine, then obeys the main thread between steps.
import { type MessagePort, parentPort, workerData } from 'node:worker_threads';
import { v1 } from '../../proto/contract.js';
import { readModelConfig } from '../checkpoint/config.js';
import { embeddingName, openWeights, weightNamed } from '../checkpoint/weights.js';
import { createConstraints } from '../constraints/constraints.js';
import { selfCheck } from '../doctor/self-check.js';
import { Decoder } from '../model/decoder.js';
import { loadWeights } from '../model/loader.js';
import { Runner } from '../model/runner.js';
import { Sampler } from '../model/sampler.js';
import { openDevice } from '../onnx/devices.js';
import { freeHost } from '../onnx/host-memory.js';
import { Runtime } from '../onnx/runtime.js';
import { chooseOperators } from '../operators/choose-operators.js';
import { Refusal } from '../refusal.js';
import { BlockCache } from './block-cache.js';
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
const { operators, warning } = chooseOperators(device, weightNamed(weights, embeddingName).type, options);
const spec = { config, operators };
const sizes = plan(options, spec, weights, device);
if (device.gpu !== undefined) {
  const failed = selfCheck(runtime, device, spec).filter(({ passed }) => !passed);
  const names = failed.map(({ name }) => name).join(', ');
  if (names) throw new Error(`${device.name} does not agree with the CPU on: ${names}. Run \`tokenwire doctor\`.`);
}

const constraints = await createConstraints({ ...options, vocabSize: config.vocabSize });
const decoder = new Decoder(runtime, device, spec, sizes);
const sampler = new Sampler(runtime, device, config.vocabSize, sizes.limits.sequences);
const load = (folder: string) => loadWeights({ folder, config, layout: decoder.layout });
decoder.setWeights(await load(options.folder));
const staged = new StagedWeights(load, ({ memory }) => freeHost(memory));
const engine = new Engine({
  scheduler: new Scheduler(new BlockCache(sizes.blocks, operators.blockSize), sizes.limits),
  runner: new Runner(decoder, sampler),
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
      const packed = staged.take(state.checkpointDigest);
      if (!packed) throw new Refusal(`The checkpoint "${state.checkpointDigest}" is not staged.`);
      decoder.setWeights(packed);
      servingDigest = state.checkpointDigest;
    }
    engine.apply(state, newWeights);
  },
  async close() {
    port.off('message', obey);
    engine.close();
    await Promise.all([staged.close(), constraints.close()]);
    decoder.close();
    sampler.close();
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
const facts = {
  device: device.name,
  reason,
  onnxruntime: runtime.api.version,
  operators: operators.name,
  precision: options.quantize ?? operators.precision,
  slots: sizes.limits.sequences,
  maxModelLen: sizes.context,
  modelPositions: config.maxPositions,
  kvMemory: sizes.kvMemory,
  kvTokens: sizes.blocks * operators.blockSize,
};
tell({ kind: 'ready', facts, warning });
