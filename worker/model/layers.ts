import { embeddingName, type ModelWeight, stacked, type Weights, weightNamed } from '../checkpoint/weights.js';
import { Graph } from '../onnx/graph.js';
import type { ModelSpec } from './model-graph.js';

const pieceWidth = 1536;

/**
 * Adds the parts of the model that hold weights to a graph, in floating point as the trainer computes them. Modules
 * have transformers' names, and values are [tokens, width]. Casts of weights fold when the session is built.
 */
export class FloatLayers {
  readonly graph = new Graph();

  constructor(
    readonly spec: ModelSpec,
    protected readonly weights: Weights,
  ) {}

  embed(tokenIds: string): string {
    const table = this.graph.weight(embeddingName, weightNamed(this.weights, embeddingName));
    return this.graph.cast(this.graph.op('Gather', [table, tokenIds]), this.spec.precision);
  }

  /** RMS normalization along the last axis. */
  norm(x: string, module: string, gain = this.parameter([module], 'weight')): string {
    const attributes = { axis: -1, epsilon: { real: this.spec.config.normEpsilon } };
    return this.graph.op('SimplifiedLayerNormalization', [x, gain], attributes);
  }

  /** Normalizes `x`, then projects it once for each group of modules. */
  normAndProject(x: string, norm: string, groups: string[][]): string[] {
    const normalized = this.norm(x, norm);
    return groups.map((modules) => this.project(normalized, modules));
  }

  /** One product, in which the modules' outputs lie side by side. */
  project(x: string, modules: string[]): string {
    const parameters = [this.parameter(modules, 'weight'), ...this.bias(modules)];
    const [outputs] = this.stored(modules, 'weight').shape as [number];
    return this.inPieces(outputs, (piece) =>
      this.graph.op('Gemm', [x, ...parameters.map((parameter) => piece(parameter, 0))], { transB: 1 }),
    );
  }

  /**
   * On the CPU a product as wide as the vocabulary runs a third faster in pieces. `build` makes one piece's product,
   * and cuts that piece from its constants with the function that it is given.
   */
  protected inPieces(outputs: number, build: (piece: (constant: string, axis: number) => string) => string): string {
    const { graph } = this;
    if (outputs < 16 * pieceWidth || this.spec.precision !== 'float32') return build((constant) => constant);
    const pieces = Array.from({ length: Math.ceil(outputs / pieceWidth) }, (_, index) => {
      const range = [graph.integers(index * pieceWidth), graph.integers((index + 1) * pieceWidth)];
      return build((constant, axis) => graph.op('Slice', [constant, ...range, graph.integers(axis)]));
    });
    return graph.op('Concat', pieces, { axis: 1 });
  }

  protected bias(modules: string[]): string[] {
    return this.weights.has(`${modules[0]}.bias`) ? [this.parameter(modules, 'bias')] : [];
  }

  protected stored(modules: string[], kind: 'weight' | 'bias'): ModelWeight {
    return stacked(
      this.weights,
      modules.map((module) => `${module}.${kind}`),
    );
  }

  protected parameter(modules: string[], kind: 'weight' | 'bias'): string {
    const weight = this.stored(modules, kind);
    const stored = this.graph.weight(modules.map((module) => `${module}.${kind}`).join('+'), weight);
    return weight.type === this.spec.precision ? stored : this.graph.cast(stored, this.spec.precision);
  }
}
