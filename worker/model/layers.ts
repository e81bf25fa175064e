import type { ModelConfig } from '../checkpoint/config.js';
import { embeddingName, headName, stacked, type Weights, weightNamed } from '../checkpoint/weights.js';
import type { Graph } from '../onnx/graph.js';
import type { FloatType } from '../onnx/tensor.js';

/** The parts of the model that hold weights. Modules have transformers' names, and values are [tokens, width]. */
export interface Layers {
  embed(tokenIds: string): string;
  /** Normalizes `x`, then projects it once for each group of modules, whose outputs lie side by side. */
  normAndProject(x: string, norm: string, groups: string[][]): string[];
  /** Returns `residual` plus the projection of `x`. */
  projectOnto(residual: string, x: string, module: string): string;
  /** RMS normalization along the last axis. */
  norm(x: string, module: string): string;
}

/** The module that gives the logits. */
export function headModule(config: ModelConfig): string {
  return (config.tiedEmbeddings ? embeddingName : headName).replace('.weight', '');
}

/** Computes in floating point, as the trainer does. Casts of weights fold when the session is built. */
export class FloatLayers implements Layers {
  constructor(
    private readonly graph: Graph,
    private readonly weights: Weights,
    private readonly config: ModelConfig,
    private readonly precision: FloatType,
  ) {}

  embed(tokenIds: string): string {
    const table = this.graph.weight(embeddingName, weightNamed(this.weights, embeddingName));
    return this.graph.cast(this.graph.op('Gather', [table, tokenIds]), this.precision);
  }

  normAndProject(x: string, norm: string, groups: string[][]): string[] {
    const normalized = this.norm(x, norm);
    return groups.map((modules) => this.#project(normalized, modules));
  }

  projectOnto(residual: string, x: string, module: string): string {
    return this.graph.op('Add', [residual, this.#project(x, [module])]);
  }

  norm(x: string, module: string): string {
    const attributes = { axis: -1, epsilon: { real: this.config.normEpsilon } };
    return this.graph.op('SimplifiedLayerNormalization', [x, this.#parameter([module], 'weight')], attributes);
  }

  #project(x: string, modules: string[]): string {
    const bias = this.weights.has(`${modules[0]}.bias`) ? [this.#parameter(modules, 'bias')] : [];
    return this.graph.op('Gemm', [x, this.#parameter(modules, 'weight'), ...bias], { transB: 1 });
  }

  #parameter(modules: string[], kind: 'weight' | 'bias'): string {
    const names = modules.map((module) => `${module}.${kind}`);
    const weight = stacked(this.weights, names);
    const stored = this.graph.weight(names.join('+'), weight);
    return weight.type === this.precision ? stored : this.graph.cast(stored, this.precision);
  }
}
