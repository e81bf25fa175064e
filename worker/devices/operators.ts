// What a device supplies to the model's graph. Values are [tokens, width], and tensors have transformers' names.
import type { CustomOperator } from '../ground/onnx/custom-operators.js';
import { Graph, type Shape } from '../ground/onnx/graph.js';
import type { ElementType, FloatType, Tensor } from '../ground/onnx/tensor.js';

/** An input that holds weights: these tensors of the checkpoint, one after the other. */
export interface Parameter {
  tensors: string[];
  /** A type for the tensors as they lie, or else they become a matrix of the CPU's kernels. */
  form: FloatType | { gated: boolean; quantized: boolean };
}

export interface AdapterLimits {
  count: number;
  rank: number;
}

/** The names of an adapter's two matrices for the layer `name`. */
export const adapterTensors = (name: string): [a: string, b: string] => [`${name}.lora_A`, `${name}.lora_B`];

/** A graph whose weights are inputs, so that it outlasts them. */
export class ModelGraph extends Graph {
  readonly parameters = new Map<string, Parameter>();
  /** The layers that take adapters, each with its modules as `tensors`, and the inputs that hold all slots' worth. */
  readonly adapted = new Map<string, Parameter>();
  readonly adapterInputs = new Map<string, Omit<Tensor, 'data'>>();

  /** `shapes` are those of the checkpoint's tensors. */
  constructor(
    readonly shapes: ReadonlyMap<string, number[]>,
    readonly adapterLimits?: AdapterLimits,
  ) {
    super();
  }

  adapterInput(name: string, type: ElementType, shape: number[]): string {
    this.adapterInputs.set(name, { type, shape });
    return this.input(name, type, shape);
  }

  /** Asking twice for the same gives the same input. */
  parameter(tensors: string[], form: Parameter['form']): string {
    const packed = typeof form === 'object';
    const name = tensors.join('+') + (packed && form.quantized ? '.int8' : '');
    if (this.parameters.has(name)) return name;
    this.parameters.set(name, { tensors, form });
    const [type, shape]: [ElementType, Shape?] = packed ? ['uint8'] : [form, this.#stackedShape(tensors)];
    return this.input(name, type, shape);
  }

  /** The modules' biases as one input, or the empty name if they have none. */
  bias(modules: string[], type: FloatType): string {
    const names = modules.map((module) => `${module}.bias`);
    return this.shapes.has(names[0] as string) ? this.parameter(names, type) : '';
  }

  #stackedShape(tensors: string[]): number[] {
    return stackedShape(tensors.map((tensor) => this.shapes.get(tensor) as number[]));
  }
}

export function stackedShape(shapes: number[][]): number[] {
  return [shapes.reduce((rows, [own = 0]) => rows + own, 0), ...(shapes[0] as number[]).slice(1)];
}

export interface LinearLayer {
  /** Their outputs lie side by side. */
  modules: string[];
  /** There are two modules, and the output is SiLU of the first's times the second's. */
  gated?: boolean;
  /** An RMS norm that the input goes through first. */
  norm?: { module: string; epsilon: number };
  /** A value that is added last. */
  residual?: string;
  /** What `chooseAdapters` gave for these rows, if the layer takes adapters. */
  adapters?: string;
}

/** The inputs that say where a step's tokens belong. model-graph.ts describes them. */
export interface Paging {
  bounds: string;
  starts: string;
  blockTable: string;
  reach: string;
}

export interface AttentionLayer extends Paging {
  heads: number;
  kvHeads: number;
  headSize: number;
  /** How many positions a token sees, its own included, or 0 for all. */
  window: number;
  /** The inputs that hold keys and values, which the layer writes into. */
  caches: [keys: string, values: string];
  rotation?: [cos: string, sin: string];
  /** RMS norms over each head, before the rotation. */
  norms?: { modules: [queries: string, keys: string]; epsilon: number };
}

export interface Operators {
  /** For the log. */
  readonly name: string;
  readonly precision: FloatType;
  /** How many tokens a block of the cache holds. */
  readonly blockSize: number;
  /** How many tokens a step should prefill. */
  readonly prefillTokens: number;
  /** The longest span for which attention with a sliding window is right, if there is a limit. */
  readonly longestWindowedSpan?: number;
  /** The operators that onnxruntime must be taught. */
  readonly custom?: CustomOperator[];
  /** The C library that packs matrices, if one computes with them. */
  readonly library?: string;
  embed(graph: ModelGraph, tokenIds: string, tensor: string): string;
  /** `slots` has each token's adapter slot, or 0. */
  chooseAdapters(graph: ModelGraph, slots: string): string;
  linear(graph: ModelGraph, x: string, layer: LinearLayer): string;
  /** `qkv` holds each token's queries, then its keys, then its values. */
  attention(graph: ModelGraph, qkv: string, layer: AttentionLayer): string;
}

/** An attention that updates a cache as an output gives that output this name. */
export const updated = (cache: string) => `${cache}.updated`;
