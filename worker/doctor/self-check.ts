// Runs a small generated model on a device, in every way that the engine does, and compares it with the CPU.
import { v1 } from '../../proto/contract.js';
import type { ModelConfig } from '../checkpoint/config.js';
import { type ModelWeight, type Weights, weightShapes } from '../checkpoint/weights.js';
import { Decoder, type ModelSpec } from '../model/decoder.js';
import { packWeights } from '../model/packing.js';
import { Runner, type Task } from '../model/runner.js';
import { type SampleRow, Sampler, type Scored } from '../model/sampler.js';
import { Cpu } from '../onnx/cpu.js';
import type { Device } from '../onnx/device.js';
import { narrow } from '../onnx/floats.js';
import type { Runtime } from '../onnx/runtime.js';
import { hostTensor } from '../onnx/tensor.js';
import { CpuOperators } from '../operators/cpu-operators.js';
import type { Operators } from '../operators/operators.js';

export interface CheckResult {
  name: string;
  /** The largest difference between logprobs. */
  gap: number;
  tolerance: number;
  passed: boolean;
}

/** The served model's attention, where there is one, since its shape decides which kernels run. */
type Likeness = { operators: Operators; config?: Pick<ModelConfig, 'heads' | 'kvHeads' | 'headSize' | 'qkNorm'> };

const tolerances = { float32: 1e-3, float16: 0.03, bfloat16: 0.2 };
const vocabSize = 5003;
const slots = 4;

export function selfCheck(runtime: Runtime, device: Device, like: Likeness): CheckResult[] {
  const { heads = 4, kvHeads = 2, headSize = 64, qkNorm = true } = like.config ?? {};
  const { blockSize, precision } = like.operators;
  const context = blockSize + 48;
  const sizes = { vocabSize, hiddenSize: 128, intermediateSize: 256, layers: 2, maxPositions: context };
  const features = { tiedEmbeddings: false, qkvBias: true, outputBias: false, mlpBias: false, qkNorm };
  const config = { ...sizes, ...features, heads, kvHeads, headSize, normEpsilon: 1e-5, ropeTheta: 10_000 };
  const cpu = new Cpu();
  const opened: { close(): void }[] = [cpu];
  const open = <Part extends { close(): void }>(part: Part) => {
    opened.unshift(part);
    return part;
  };
  const sampler = (on: Device) => open(new Sampler(runtime, on, vocabSize, slots));
  const runner = (on: Device, spec: ModelSpec) => {
    const decoder = open(new Decoder(runtime, on, spec, { context, blocks: 16, rows: context }));
    decoder.setWeights(packWeights(decoder.layout, randomWeights(config)));
    return new Runner(decoder, sampler(on));
  };
  try {
    const reference = runner(cpu, { config, operators: new CpuOperators('typescript', undefined) });
    return [
      ...checkModel(runner(device, { ...like, config }), reference, blockSize, tolerances[precision]),
      compare('sampling', sampleAll(sampler(device)), sampleAll(sampler(cpu)), tolerances.float32),
    ];
  } finally {
    for (const part of opened) part.close();
  }
}

/** The reference reads each text in one piece, and so shares no cache handling with the subject. */
function checkModel(subject: Runner, reference: Runner, block: number, tolerance: number): CheckResult[] {
  const text = (seed: number, length: number) => Array.from(uniform(seed, length), (at) => Math.floor(at * vocabSize));
  const [first, second] = [text(1, block + 48), text(2, 16)];
  const span = (blocks: number[], tokens: number[], start: number, end: number): Task => ({
    blocks,
    start,
    tokens: tokens.slice(start, end),
  });
  const read = (runner: Runner, blocks: number[], tokens: number[], start: number, end: number) => {
    const scoring = { start: start + 1, targets: tokens.slice(start + 1, end + 1), alternatives: 0 };
    return runner.run([], [{ ...span(blocks, tokens, start, end), scoring }]).flatMap(({ scores = [] }) => scores);
  };
  const whole = (tokens: number[]) => read(reference, [...Array(16).keys()], tokens, 0, tokens.length - 1);
  const [firstScores, secondScores] = [whole(first), whole(second)];
  const decode = (blocks: number[], tokens: number[], position: number): Task => ({
    ...span(blocks, tokens, position, position + 1),
    row: row({ forcedTokenIds: tokens.slice(position + 1, position + 2) }),
  });

  const prefill = read(subject, [5], first, 0, 11);
  subject.run([], [span([5], first, 11, 14), span([2], second, 0, 9)]);
  const chunks = read(subject, [5, 1], first, 14, block + 40);
  subject.run([{ from: 1, to: 3 }], []);
  const copied = read(subject, [5, 3], first, block + 29, block + 35);
  const decoded = [0, 1].flatMap((step) => {
    const tasks = [decode([5, 1], first, block + 40 + step), decode([5, 3], first, block + 35 + step)];
    return subject.run([], [...tasks, decode([2], second, 9 + step)]).flatMap(({ token }) => token ?? []);
  });
  const expected = [0, 1].flatMap((step) => [
    firstScores[block + 40 + step],
    firstScores[block + 35 + step],
    secondScores[9 + step],
  ]);
  return [
    compare('prefill', prefill, firstScores, tolerance),
    compare('chunks', chunks, firstScores.slice(14), tolerance),
    compare('prefix copy', copied, firstScores.slice(block + 29), tolerance),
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
  return { sampling, seed: { low: 1, high: 0 }, choiceIndex: 0, position: 0, outputLength: 0 };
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
    const values = uniform(
      100 + seed,
      shape.reduce((a, b) => a * b),
    ).map((value) => mean + spread * (value - 0.5));
    const stored = narrow('bfloat16', values);
    return [name, { type: 'bfloat16', shape, read: (bytes, at) => bytes.set(stored.subarray(at, at + bytes.length)) }];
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
