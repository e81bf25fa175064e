// Runs a small generated model on a device, in every way that the engine does, and compares it with the CPU.

import type { ModelConfig } from '../../architectures/model-config.js';
import type { Device, OperatorOptions } from '../../devices/device.js';
import { hostDevice } from '../../devices/devices.js';
import type { Operators } from '../../devices/operators.js';
import { freeHost } from '../../ground/onnx/host-memory.js';
import type { Runtime } from '../../ground/onnx/runtime.js';
import { stateCost } from '../decoder/state-tensors.js';
import { Model } from '../model.js';
import type { ModelSpec } from '../model-spec.js';
import { packAdapter } from '../weights/adapter-packing.js';
import { packWeights, type WeightSet } from '../weights/packing.js';
import { checkSampler } from './check-sampler.js';
import { alternatives, type CheckResult, compare, limitsOf } from './comparison.js';
import { generatedAdapter, generatedConfig, generatedText, generatedWeights } from './generated-model.js';
import { type Reader, type Reading, type Text, Trial } from './trial.js';

export interface CheckOptions extends Pick<OperatorOptions, 'operatorCache'> {
  enforceEager?: boolean;
  /** Leaves out long contexts, and the wake. */
  short?: boolean;
  /** Checks the graph that takes adapters. */
  adapters?: boolean;
  withoutSampler?: boolean;
}

export interface Findings {
  results: CheckResult[];
  /** On the generated model, so they show what a step costs apart from its arithmetic. */
  tokensPerSecond: { prefill: number; decode: number };
}

const blocks = 99;
const sequences = 16;
/** For a hybrid: two for each sequence, as each may leave a snapshot. */
const cacheSize = { blocks, states: 2 * sequences };
const shortLength = 80;
const adapterLimits = { count: 2, rank: 8 };

/** The short check, on a model like the one that is to be served. */
export function requireAgreement(runtime: Runtime, device: Device, spec: ModelSpec, options: CheckOptions): void {
  const { results } = selfCheck(runtime, device, spec.operators, spec.config, {
    ...options,
    short: true,
    adapters: Boolean(spec.adapters),
  });
  const names = results.flatMap(({ name, passed }) => (passed ? [] : name)).join(', ');
  if (names) throw new Error(`${device.name} does not agree with the CPU on: ${names}. Run \`tokenwire doctor\`.`);
}

/** Leaves the device released. */
export function selfCheck(
  runtime: Runtime,
  device: Device,
  operators: Operators,
  like: ModelConfig,
  { operatorCache, enforceEager, short, adapters, withoutSampler }: CheckOptions,
): Findings {
  // Past 1,024 tokens, CUDA splits a decode's attention.
  const context = short ? operators.blockSize + shortLength : 1150;
  const config = generatedConfig(like, context);
  const sizes = { context, sequences, rows: context, prefillTokens: context, eager: enforceEager };
  const shared = { config, adapters: adapters ? adapterLimits : undefined };
  const subject = new Model(runtime, device, { ...shared, operators }, sizes);
  const cpu = hostDevice();
  const others = { operatorCache, operators: device.isReference ? 'typescript' : 'auto' };
  const reference = new Model(runtime, cpu, { ...shared, ...cpu.operators('bfloat16', others) }, sizes);
  const load = (seed: number) => {
    for (const model of [subject, reference]) {
      model.setWeights(packWeights(model.layout, generatedWeights(config, seed)));
      model.wake(() => cacheSize);
    }
  };

  const loadedAdapters: WeightSet[] = [];
  const trial = new Trial(subject, {
    blockSize: operators.blockSize,
    blocks,
    hybrid: stateCost(subject.program).bytes > 0,
  });
  const results: CheckResult[] = [];
  const check = (name: string) => results.push(compare(name, trial.takePairs(), limitsOf[operators.precision]));
  let tokensPerSecond: Findings['tokensPerSecond'];
  try {
    load(1);
    const long = scoreWhole(reference, config, 1, context);
    const brief = scoreWhole(reference, config, 2, shortLength);
    const readers = prefill(trial, long, brief);
    check('prefill');
    readers.push(...share(trial, readers[0] as Reader, short ? 3 : 12));
    check('shared blocks');
    decode(trial, readers, short ? 1 : 4, true);
    check('decode');
    decode(trial, readers, short ? 3 : 12, false);
    episode(trial, brief);
    check(device.replays && !enforceEager ? 'graph replay' : 'pure decode');

    load(2);
    const again = scoreWhole(reference, config, 2, shortLength);
    tokensPerSecond = episode(trial, again);
    check('after an update');
    if (adapters) {
      for (const model of [subject, reference]) {
        loadedAdapters.push(...[3, 8].map((rank) => packAdapter(model.layout, generatedAdapter(config, rank, rank))));
        for (const adapter of loadedAdapters.slice(-2)) model.adapters.take(adapter, []);
      }
      mixAdapters(
        trial,
        [0, 1, 2].map((slot) => scoreWhole(reference, config, 3, shortLength, slot)),
      );
      check('adapters');
    }
    if (!short) {
      subject.sleep();
      subject.wake(() => cacheSize);
      episode(trial, again);
      check('after a wake');
    }
  } finally {
    subject.close();
    reference.close();
    for (const { memory } of loadedAdapters) freeHost(memory);
  }
  if (trial.routesAgree.length > 0) results.push(allAgree('routed experts', trial.routesAgree));
  if (!device.samplesOnHost && !withoutSampler) results.push(checkSampler(runtime, device, like.vocabSize));
  return { results, tokensPerSecond };
}

/** A position that differs has a gap of 1. */
function allAgree(name: string, agreements: boolean[]): CheckResult {
  const mean = agreements.filter((agrees) => !agrees).length / agreements.length;
  const limits = { mean: 0, largest: 0 };
  return { name, positions: agreements.length, mean, largest: Math.ceil(mean), limits, passed: mean === 0 };
}

/** The reference reads a text in one piece, and so shares no cache handling with the subject. */
function scoreWhole(reference: Model, config: ModelConfig, seed: number, length: number, slot = 0): Text {
  const tokens = generatedText(config, seed, length);
  const routed = reference.program.routes.length > 0;
  const span = { slot, routed, blocks: [...Array(blocks).keys()], start: 0, tokens: tokens.slice(0, -1) };
  const [outcome] = reference.run([], [{ ...span, scoring: { start: 1, targets: tokens.slice(1), alternatives } }]);
  const routes = routed ? reference.routes(span.blocks, 0, length - 1) : undefined;
  return { tokens, slot, routes, scores: outcome?.scores ?? [] };
}

const open = (text: Text): Reader => ({ text, blocks: [], length: 0 });
/** What the later steps read of each text, at most. */
const leftOver = 50;

function prefill(trial: Trial, long: Text, brief: Text): Reader[] {
  const first = open(long);
  const second = open(brief);
  const end = long.tokens.length - leftOver;
  trial.step([[first, 11]]);
  trial.step([
    [first, 3],
    [second, 9],
  ]);
  while (first.length < end) trial.step([[first, Math.min(end - first.length, 300)]], 75);
  return [first, second];
}

/** Forks branch off all along the reader, in blocks and at its very end. */
function share(trial: Trial, reader: Reader, count: number): Reader[] {
  const forks = Array.from({ length: count }, (_, at) =>
    trial.fork(reader, Math.ceil((reader.length * (at + 1)) / count)),
  );
  trial.step(forks.map((fork): Reading => [fork, 10]));
  return forks;
}

/** The rows change places, and one comes and goes. A `mixed` step also reads a chunk, so it cannot be replayed. */
function decode(trial: Trial, readers: Reader[], steps: number, mixed: boolean): void {
  for (let step = 0; step < steps; step++) {
    readers.push(readers.shift() as Reader);
    trial.step(readers.slice(step % 2).map((reader, at): Reading => [reader, mixed && at === 0 ? 2 : 1]));
  }
}

function mixAdapters(trial: Trial, texts: Text[]): void {
  trial.restart();
  const readers = texts.map(open);
  trial.step(readers.map((reader): Reading => [reader, 20]));
  decode(trial, readers, 6, false);
}

/** The same shapes every time, so that a graph which was captured before an update is replayed after it. */
function episode(trial: Trial, text: Text): Findings['tokensPerSecond'] {
  const rate = (tokens: number, run: () => void) => {
    const start = performance.now();
    run();
    return (1000 * tokens) / (performance.now() - start);
  };
  trial.restart();
  const first = open(text);
  const prefill = rate(40, () => trial.step([[first, 40]]));
  const readers = [first, ...Array.from({ length: 7 }, (_, at) => trial.fork(first, 5 * (at + 1)))];
  decode(trial, readers, 2, false);
  // A prefill between two replays.
  trial.step([[first, 8]]);
  return { prefill, decode: rate(45, () => decode(trial, readers, 6, false)) };
}
