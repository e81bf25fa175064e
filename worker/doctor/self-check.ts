// Runs a small generated model on a device, in every way that the engine does, and compares it with the CPU.
import { v1 } from '../../proto/contract.js';
import type { ModelConfig } from '../checkpoint/config.js';
import { type ModelWeight, type Weights, weightShapes } from '../checkpoint/weights.js';
import { FloatLayers } from '../model/layers.js';
import { type ModelSpec, modelGraph } from '../model/model-graph.js';
import { Runner } from '../model/runner.js';
import { type SampleRow, Sampler, type Scored } from '../model/sampler.js';
import { Cpu } from '../onnx/cpu.js';
import type { Device } from '../onnx/device.js';
import type { Runtime } from '../onnx/runtime.js';
import { type FloatType, hostTensor } from '../onnx/tensor.js';

export interface CheckResult {
  name: string;
  /** The largest difference between logprobs. */
  gap: number;
  tolerance: number;
  passed: boolean;
}

/** The served model's attention, where there is one, since its shape decides which kernels run. */
type Likeness = { precision: FloatType; config?: Pick<ModelConfig, 'heads' | 'kvHeads' | 'headSize' | 'qkNorm'> };

const tolerances = { float32: 1e-3, float16: 0.03, bfloat16: 0.2 };
const vocabSize = 5003;
const slots = 4;

export function selfCheck(runtime: Runtime, device: Device, like: Likeness): CheckResult[] {
  const { heads = 4, kvHeads = 2, headSize = 64, qkNorm = true } = like.config ?? {};
  const sizes = { vocabSize, hiddenSize: 128, intermediateSize: 256, layers: 2, maxPositions: 64 };
  const features = { tiedEmbeddings: false, qkvBias: true, outputBias: false, mlpBias: false, qkNorm };
  const config = { ...sizes, ...features, heads, kvHeads, headSize, normEpsilon: 1e-5, ropeTheta: 10_000 };
  const cpu = new Cpu();
  const opened: { close(): void }[] = [cpu];
  const open = <Part extends { close(): void }>(part: Part) => {
    opened.unshift(part);
    return part;
  };
  const runner = (on: Device, precision: FloatType) => {
    const spec: ModelSpec = { config, precision, capacity: config.maxPositions };
    const model = runtime.createSession(modelGraph(new FloatLayers(spec, randomWeights(config))), on.gpu);
    return open(new Runner(runtime, on, spec, slots, model));
  };
  const sampler = (on: Device) => open(new Sampler(runtime, on, vocabSize, slots));
  try {
    return [
      ...checkModel(runner(device, like.precision), runner(cpu, 'float32'), tolerances[like.precision]),
      compare('sampling', sampleAll(sampler(device)), sampleAll(sampler(cpu)), tolerances.float32),
    ];
  } finally {
    for (const part of opened) part.close();
  }
}

/** The reference reads each text in one piece, and so shares no cache handling with the subject. */
function checkModel(subject: Runner, reference: Runner, tolerance: number): CheckResult[] {
  const text = (seed: number) => Array.from(uniform(seed, 48), (value) => Math.floor(value * vocabSize));
  const [first, second] = [text(1), text(2)];
  const read = (runner: Runner, slot: number, tokens: number[], start: number, end: number, scored = true) => {
    const targets = scored ? tokens.slice(start + 1, end + 1) : [];
    return runner.prefill({ slot, start, tokenIds: tokens.slice(start, end), targets, alternatives: 0 });
  };
  const [firstScores, secondScores] = [read(reference, 0, first, 0, 47), read(reference, 0, second, 0, 47)];
  const feed = (tokens: number[], position: number) => ({
    tokenId: tokens[position] as number,
    position,
    row: row({ forcedTokenIds: tokens.slice(position + 1, position + 2) }),
  });

  const prefill = read(subject, 0, first, 0, 17);
  read(subject, 0, first, 17, 22, false);
  const chunks = read(subject, 0, first, 22, 40);
  subject.copy({ from: 0, to: 3, start: 0, end: 29 });
  const copied = read(subject, 3, first, 29, 35);
  read(subject, 2, second, 0, 9, false);
  const idle = { tokenId: 0, position: 0 };
  const decoded = [0, 1].flatMap((step) =>
    subject.decode([feed(first, 40 + step), idle, feed(second, 9 + step), feed(first, 35 + step)]),
  );
  const expected = [0, 1].flatMap((step) => [firstScores[40 + step], secondScores[9 + step], firstScores[35 + step]]);
  return [
    compare('prefill', prefill, firstScores, tolerance),
    compare('chunks', chunks, firstScores.slice(22), tolerance),
    compare('prefix copy', copied, firstScores.slice(29), tolerance),
    compare('ragged decode', decoded, expected, tolerance),
  ];
}

/** Takes fixed logits through every stage of the sampler. */
function sampleAll(sampler: Sampler): Scored[] {
  const logits = uniform(3, slots * vocabSize).map((value) => 8 * value);
  const counts = new Map(Array.from({ length: 999 }, (_, id) => [id * 5, id % 3]));
  const plain = [{ temperature: 0 }, { temperature: 0.7 }, { logprobsMode: v1.LogprobsMode.LOGPROBS_MODE_RAW }, {}];
  const adjusted = [
    row({ topK: 40, topP: 0.8 }),
    row({ topP: 0.9, minP: 0.01 }),
    row({ allowedTokenIds: [7, 2500, vocabSize - 1], logitBias: [new v1.LogitBias({ tokenId: 7, bias: 2 })] }),
    { ...row({ repetitionPenalty: 1.3, frequencyPenalty: 0.5 }), counts },
  ];
  return [plain.map(row), adjusted].flatMap((rows) => sampler.sample(hostTensor(logits, [slots, vocabSize]), rows));
}

function row(settings: v1.Sampling.$Properties): SampleRow {
  const sampling = new v1.Sampling({ temperature: 1, topP: 1, repetitionPenalty: 1, logprobs: 2, ...settings });
  return { sampling, seed: { low: 1, high: 0 }, choiceIndex: 0, position: 0 };
}

function compare(name: string, actual: Scored[], expected: (Scored | undefined)[], tolerance: number): CheckResult {
  const gaps = actual.map(({ tokenId, logprob, fault }, at) => {
    const other = expected[at];
    return !fault && tokenId === other?.tokenId ? Math.abs(logprob - other.logprob) : Infinity;
  });
  const gap = Math.max(...gaps);
  return { name, gap, tolerance, passed: gap <= tolerance };
}

/** Stored as bfloat16, so that every precision starts from the same values. Norms are near 1. */
function randomWeights(config: ModelConfig): Weights {
  const entries = [...weightShapes(config)].map(([name, shape], seed): [string, ModelWeight] => {
    const [mean, spread] = name.includes('norm') ? [1, 0.5] : [0, 4 / Math.sqrt(shape.at(-1) as number)];
    const fill = (bytes: Uint8Array) => {
      const values = uniform(100 + seed, bytes.length / 2).map((value) => mean + spread * (value - 0.5));
      bytes.set(new Uint8Array(Uint16Array.from(new Uint32Array(values.buffer), (bits) => bits >>> 16).buffer));
    };
    return [name, { type: 'bfloat16', shape, fill }];
  });
  return new Map(entries);
}

/** Numbers from 0 to 1, from a linear congruential generator. */
function uniform(seed: number, length: number): Float32Array {
  let state = Math.imul(seed, 0x9e3779b9);
  return new Float32Array(length).map(() => {
    state = Math.imul(state, 1664525) + 1013904223;
    return (state >>> 8) / 2 ** 24;
  });
}
