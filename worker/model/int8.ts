// `--quantize int8`: integer products with a scale for each token and for each output, so that no row's numbers depend
// on another row. A few channels hold values far larger than the rest, and would use up the 8 bits. Three things help:
//
// - Smoothing: a channel that is large in the activations is divided there, and multiplied in the weights.
// - Rotation: both sides are multiplied in blocks by a Hadamard matrix, which spreads what is left and cancels out.
// - The tenth of the down projections with the largest activations stay in float32.
import type { Weights } from '../checkpoint/weights.js';
import { Graph } from '../onnx/graph.js';
import type { Runtime } from '../onnx/runtime.js';
import { byteLength, hostTensor, type Tensor } from '../onnx/tensor.js';
import { type Calibration, type ChannelSizes, calibrate } from './calibration.js';
import { FloatLayers } from './layers.js';
import type { ModelSpec } from './model-graph.js';

/** The size of the rotation's blocks, if it divides the width. Larger ones spread better and cost more. */
const largestBlock = 64;

/** Integers from -127 to 127, and the magnitude that 127 stands for in each row. */
type Rows = [values: string, peaks: string];

const unsignedZero: Tensor<Uint8Array> = { type: 'uint8', shape: [], data: Uint8Array.of(128) };
const signedZero: Tensor<Uint8Array> = { type: 'int8', shape: [], data: Uint8Array.of(0) };

export class Int8Layers extends FloatLayers {
  readonly #runtime: Runtime;
  readonly #calibration: Calibration;
  readonly #unquantized: string[];
  readonly #weightZero: Tensor<Uint8Array>;

  constructor(spec: ModelSpec, weights: Weights, runtime: Runtime) {
    super(spec, weights);
    this.#runtime = runtime;
    this.#weightZero = signedWeightsSaturate(runtime) ? unsignedZero : signedZero;
    this.#calibration = calibrate(runtime, spec, weights);
    const peak = (module: string) => this.#sizes([module]).peak.reduce((a, b) => Math.max(a, b));
    const downs = [...this.#calibration.keys()].filter((module) => module.endsWith('down_proj'));
    this.#unquantized = downs.sort((a, b) => peak(b) - peak(a)).slice(0, Math.round(downs.length / 10));
  }

  override normAndProject(x: string, norm: string, groups: string[][]): string[] {
    const { graph } = this;
    const factors = smoothing(groups.map((modules) => this.#sizes(modules)));
    const gain = graph.op('Div', [this.parameter([norm], 'weight'), graph.constant(hostTensor(factors))]);
    const rows = quantize(graph, this.norm(x, norm, gain), factors.length, unsignedZero);
    return groups.map((modules) => this.#product(rows, modules, factors));
  }

  override project(x: string, modules: string[]): string {
    if (modules.some((module) => this.#unquantized.includes(module))) return super.project(x, modules);
    const factors = this.#sizes(modules).typical.map(() => 1);
    return this.#product(quantize(this.graph, x, factors.length, unsignedZero), modules, factors);
  }

  #sizes([module]: string[]): ChannelSizes {
    return this.#calibration.get(module as string) as ChannelSizes;
  }

  #product([values, peaks]: Rows, modules: string[], factors: Float32Array): string {
    const { graph } = this;
    const { matrix, scales } = this.#quantizeWeights(modules, factors);
    const stored = graph.weight(`${modules.join('+')}.int8`, { ...matrix, fill: (bytes) => bytes.set(matrix.data) });
    const weightScales = graph.constant(hostTensor(scales));
    const zeros = [graph.constant(unsignedZero), graph.constant(this.#weightZero)];
    const product = this.inPieces(scales.length, (piece) => {
      const inputs = [values, piece(stored, 1), peaks, piece(weightScales, 0), ...zeros];
      return graph.op('com.microsoft.MatMulIntegerToFloat', inputs);
    });
    const [bias] = this.bias(modules);
    return bias ? graph.op('Add', [product, bias]) : product;
  }

  /** Runs a small graph of its own, because folding these steps at load would keep every one of their results. */
  #quantizeWeights(modules: string[], factors: Float32Array) {
    const { type, shape, fill } = this.stored(modules, 'weight');
    const data = new Uint8Array(byteLength({ type, shape }));
    fill(data);

    const graph = new Graph();
    const weight = graph.cast(graph.input('weight', type), 'float32');
    const smoothed = graph.op('Mul', [weight, graph.constant(hostTensor(factors))]);
    const [values, peaks] = quantize(graph, smoothed, factors.length, this.#weightZero);
    graph.output('matrix', this.#weightZero.type, graph.op('Transpose', [values]));
    graph.output('scales', 'float32', graph.op('Div', [peaks, graph.scalar(127 * 127)]));

    const [outputs, inputs] = shape as [number, number];
    const matrix: Tensor<Uint8Array> = {
      type: this.#weightZero.type,
      shape: [inputs, outputs],
      data: new Uint8Array(inputs * outputs),
    };
    const scales = new Float32Array(outputs);
    const session = this.#runtime.createSession(graph, undefined);
    session.run({ weight: { type, shape, data } }, { matrix, scales: hostTensor(scales, [outputs, 1]) });
    session.close();
    return { matrix, scales };
  }
}

/** Signed weights are twice as fast, but x64 processors without VNNI clip pairs of their products to 16 bits. */
function signedWeightsSaturate(runtime: Runtime): boolean {
  const graph = new Graph();
  const weights = graph.constant({ type: 'int8', shape: [64, 64], data: new Uint8Array(64 * 64).fill(127) });
  graph.output('sums', 'int32', graph.op('MatMulInteger', [graph.input('x', 'uint8'), weights]));
  const sums = hostTensor(new Int32Array(64), [1, 64]);
  const session = runtime.createSession(graph, undefined);
  session.run({ x: hostTensor(new Uint8Array(64).fill(255), [1, 64]) }, { sums });
  session.close();
  return sums.data[0] !== 64 * 255 * 127;
}

/** The error of a product is least when each channel is equally large on its two sides. */
function smoothing(products: ChannelSizes[]): Float32Array {
  const [{ typical }] = products as [ChannelSizes];
  // A channel that was quiet on the made-up text need not be so on real text.
  const floor = 0.2 * (typical.toSorted()[typical.length >> 1] as number) + 1e-6;
  return typical.map((activation, channel) => {
    const squares = products.reduce((sum, { weight }) => sum + (weight[channel] as number), 1e-12);
    return Math.sqrt(Math.hypot(activation, floor) / Math.sqrt(squares));
  });
}

function quantize(graph: Graph, x: string, width: number, zero: Tensor<Uint8Array>): Rows {
  const block = Math.min(largestBlock, width & -width);
  const blocks = graph.op('MatMul', [graph.reshape(x, -1, block), graph.constant(hadamard(block))]);
  const rotated = graph.reshape(blocks, -1, width);
  const peaks = graph.op('ReduceMax', [graph.op('Abs', [rotated]), graph.integers(1)]);
  const unit = graph.op('Div', [rotated, peaks]);
  return [graph.op('QuantizeLinear', [unit, graph.scalar(1 / 127), graph.constant(zero)]), peaks];
}

/** Orthogonal. An entry is negative if its row and column numbers have an odd number of bits in common. */
function hadamard(size: number): Tensor<Float32Array> {
  const entries = Float32Array.from({ length: size * size }, (_, at) => {
    let entry = 1 / Math.sqrt(size);
    for (let bits = Math.floor(at / size) & (at % size); bits; bits &= bits - 1) entry = -entry;
    return entry;
  });
  return hostTensor(entries, [size, size]);
}
