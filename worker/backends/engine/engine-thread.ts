// The body of the engine thread: builds the engine, then obeys the main thread between steps.
import { type MessagePort, parentPort, workerData } from 'node:worker_threads';
import { v1 } from '../../../proto/contract.js';
import { embeddingName } from '../../architectures/blocks/vocabulary.js';
import { readModelConfig } from '../../architectures/config.js';
import { openDevice } from '../../devices/devices.js';
import { openSource } from '../../ground/checkpoint/source.js';
import { Runtime } from '../../ground/onnx/runtime.js';
import { OutOfMemory } from '../../ground/out-of-memory.js';
import { Refusal } from '../../ground/refusal.js';
import { createConstraints } from '../../model/constraints/constraints.js';
import { requireAgreement } from '../../model/self-check/self-check.js';
import { baseFolder, type PackedAdapter } from '../../model/weights/adapter-loading.js';
import { openWeights, weightNamed } from '../../model/weights/base.js';
import { WeightLoader } from '../../model/weights/loader.js';
import type { WeightSet } from '../../model/weights/packing.js';
import type { Staged } from '../backend.js';
import { BlockCache } from './block-cache.js';
import { Drafter } from './drafts/drafter.js';
import { planDrafts } from './drafts/plan-drafts.js';
import { Engine } from './engine.js';
import { FrozenShelf } from './frozen-shelf.js';
import { hostRoom } from './host-room.js';
import { LocalAdapters } from './local-adapters.js';
import { type Call, type Commands, type EngineFacts, type Notice, pulseMs, type ThreadData } from './messages.js';
import { packReport } from './packed-report.js';
import { Scheduler } from './scheduler.js';
import { StagedWeights } from './staged-weights.js';
import { startModel } from './start-model.js';

const port = parentPort as MessagePort;
const tell = (notice: Notice) => port.postMessage(notice);
const { options, pulse }: ThreadData = workerData;

let base = baseFolder(options.folder);
let stagedBase = base;
const config = readModelConfig(options.folder);
const stored = weightNamed(openWeights(openSource(options), config), embeddingName).type;
const runtime = new Runtime({ ortLibrary: options.ortLibrary, threads: options.threads });
const { device, reason } = openDevice(runtime, options.device);
// This also runs after an exception, and the process would crash at its exit without it.
process.once('exit', () => {
  device.release();
  runtime.close();
});
const { operators, warning } = device.operators(stored, options);
const limits = options.adapterLimits;
const spec = { config, operators, adapters: limits };
if (!device.isReference) requireAgreement(runtime, device, spec, options);

const constraints = await createConstraints({ ...options, vocabSize: config.vocabSize });
const { model, sizes } = startModel(runtime, device, spec, options);
const baseLoader = new WeightLoader({ kind: 'base', config, layout: model.layout });
const staged = new StagedWeights(load, (weights) => baseLoader.free(weights));
const adapterLoader = limits && new WeightLoader<PackedAdapter>({ kind: 'adapter', config, layout: model.layout });
const adapters = new LocalAdapters({
  model,
  loader: adapterLoader,
  count: limits?.count ?? 0,
  base: () => base,
  room,
  endThread,
});
const { shelf } = adapters;
const drafts = planDrafts(model, device, sizes, options);
const engine = new Engine({
  scheduler: new Scheduler(new BlockCache(sizes.blocks, operators.blockSize, sizes.states), sizes),
  runner: model,
  drafter: drafts && new Drafter(drafts),
  adapters,
  constraints,
  report: (report, counters) => tell({ kind: 'report', report: packReport(report), counters }),
  warn: (message) => tell({ kind: 'warning', message }),
});
let servingDigest = '';
const frozen = new FrozenShelf({
  model,
  servingDigest: () => servingDigest,
  load: (folder) => baseLoader.load({ folder }),
  room,
});

function room(): number {
  const { weightBytes } = model;
  const otherBytes = sizes.kvMemory + (drafts?.copyBytes ?? 0) + model.frozen.size * weightBytes + adapters.bytes;
  const freeBytes = device.freeBytes && device.freeBytes() / (options.workersOnHost ?? 1);
  return hostRoom({ freeBytes, weightBytes, otherBytes });
}

async function load(folder: string): Promise<WeightSet> {
  stagedBase = baseFolder(folder);
  const packed = await baseLoader.load({ folder });
  try {
    model.tryWeights(packed);
    return packed;
  } catch (error) {
    baseLoader.free(packed);
    throw error;
  }
}

function wake(): void {
  try {
    model.wake(() => sizes);
  } catch (error) {
    if (!(error instanceof OutOfMemory)) throw error;
    throw new Refusal(`${device.name} has too little free memory to wake. Free some and try again. ${error.message}`);
  }
}

function switchWeights(digest: string): void {
  try {
    model.setWeights(staged.take(digest) as WeightSet);
    servingDigest = digest;
    base = stagedBase;
    adapters.rebase();
  } catch (error) {
    endThread(error);
  }
}

async function score({ kind, digest }: Staged, tokenIds: number[]): Promise<number[] | undefined> {
  if (kind === 'adapter') return shelf.borrow(digest, (adapter) => probe(tokenIds, { adapter }));
  const weights = staged.peek(digest);
  if (!weights && digest !== servingDigest) throw new Refusal(`The checkpoint "${digest}" is not staged.`);
  return probe(tokenIds, { weights });
}

function probe(...parameters: Parameters<typeof model.probe>): number[] | undefined {
  try {
    return model.probe(...parameters);
  } catch (error) {
    if (error instanceof OutOfMemory) return undefined;
    if (error instanceof Refusal) throw error;
    return endThread(error);
  }
}

/** The device may hold some of each of two sets of weights, so the thread ends before its next step. */
function endThread(error: unknown): never {
  process.nextTick(() => {
    throw error;
  });
  throw error;
}

const commands: Commands = {
  submit: (encoded) => engine.submit(v1.Submission.decode(encoded)),
  cancel: (attempts) => engine.cancel(attempts),
  end: (...parameters) => engine.end(...parameters),
  flushCache: (recompute) => engine.flushCache(recompute),
  stage: (digest, folder) => (digest === servingDigest ? undefined : staged.stage(digest, folder)),
  stageAdapter: (...parameters) => shelf.stage(...parameters),
  holdSnapshot: (digest, folder) => frozen.hold(digest, folder),
  score,
  prepareWake: wake,
  apply(orders) {
    const newWeights = orders.checkpointDigest !== servingDigest;
    // What can fail comes first, and leaves the engine as it was.
    if (newWeights && !staged.has(orders.checkpointDigest)) {
      throw new Refusal(`The checkpoint "${orders.checkpointDigest}" is not staged.`);
    }
    for (const adapter of orders.adapters) shelf.expect(adapter);
    if (orders.asleep) model.sleep();
    else wake();
    if (newWeights) switchWeights(orders.checkpointDigest);
    frozen.use(orders.snapshots);
    engine.apply(orders, newWeights);
    shelf.use(orders.adapters);
  },
  async close() {
    port.off('message', obey);
    engine.close();
    await shelf.close();
    await Promise.all([staged.close(), constraints.close(), adapterLoader?.close()]);
    model.close();
    // A plug-in may have left a timer or a socket open. This ends only the thread.
    process.exit(0);
  },
};

/** An error that nobody waits for ends the thread. */
async function obey({ id, name, parameters }: Call): Promise<void> {
  try {
    const result = await (commands[name] as (...values: unknown[]) => unknown)(...parameters);
    if (id !== undefined) tell({ kind: 'reply', id, result });
  } catch (error) {
    if (id === undefined) throw error;
    tell({ kind: 'reply', id, error: { message: (error as Error).message, refusal: error instanceof Refusal } });
  }
}

port.on('message', obey);
const beat = () => Atomics.store(pulse, 0, process.hrtime.bigint());
beat();
setInterval(beat, pulseMs);
const facts: EngineFacts = {
  device: device.name,
  reason,
  onnxruntime: runtime.api.version,
  operators: operators.name,
  precision: options.quantize ?? operators.precision,
  slots: sizes.sequences,
  maxModelLen: sizes.context,
  modelPositions: config.maxPositions,
  kvMemory: sizes.kvMemory,
  kvTokens: sizes.blocks * operators.blockSize,
  states: sizes.states || undefined,
  drafts: drafts?.coarse ? 'look-up and int8 copy' : drafts ? 'look-up' : 'off',
};
tell({ kind: 'ready', facts, warning });
