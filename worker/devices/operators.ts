// What a device supplies to the model's graph. Values are [tokens, width], and tensors have transformers' names.
import type { CustomOperator } from '../ground/onnx/custom-operators.js';
import type { FloatType } from '../ground/onnx/tensor.js';
import type { ModelGraph } from './model-graph.js';

export interface Norm {
  module: string;
  epsilon: number;
}

export interface LinearLayer {
  /** Their outputs lie side by side. */
  modules: string[];
  /** There are two modules, and the output is the `activation` of the first's times the second's. */
  gated?: boolean;
  /** SiLU unless given. GELU is the approximation with tanh. */
  activation?: 'gelu';
  /** An RMS norm that the input goes through first. */
  norm?: Norm;
  /** Its weights are never quantized. */
  exact?: boolean;
  /** Multiplies the output, before the residual is added. */
  scale?: number;
  /** An RMS norm that the output goes through then. */
  outputNorm?: Norm;
  /** A value that is added last. */
  residual?: string;
  /** What `chooseAdapters` gave for these rows, if the layer takes adapters. */
  adapters?: string;
}

/** The inputs that say where a step's tokens belong. architectures/program.ts describes them. */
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
  /** How many values at the start of a head are rotated, unless all are. */
  rotarySize?: number;
  /** Multiplies the scores, in place of 1 / √headSize. */
  scale?: number;
  /** Each head's query is followed by as many gates, whose sigmoids multiply that head's output. */
  gated?: boolean;
  /** RMS norms over each head, before the rotation. */
  norms?: { modules: [queries: string, keys: string]; epsilon: number };
}

/** The inputs that say which row of a fixed state each span reads, and which it writes. */
export interface StateRows {
  statesFrom: string;
  statesTo: string;
}

export interface DeltaShape {
  keyHeads: number;
  valueHeads: number;
  keySize: number;
  valueSize: number;
  /** How many tokens the convolution sees. */
  taps: number;
}

export interface DeltaLayer extends DeltaShape, StateRows, Pick<Paging, 'bounds'> {
  /** The fixed states: the convolution's last inputs, and each head's matrix. A row's order is the device's own. */
  history: string;
  memory: string;
  /** The tensors conv1d.weight, A_log and dt_bias. */
  convolution: string;
  logRates: string;
  stepBiases: string;
  /** Over each head's output, before its gate. */
  norm: Norm;
}

export interface Mixture {
  experts: number;
  /** How many of them a token goes to. */
  perToken: number;
  /** A token's weights add up to 1. Otherwise they are its experts' shares of the softmax over all. */
  normalized: boolean;
}

/** Both have a row for each token. */
export interface Routing {
  /** int32 [tokens, perToken], best first. Of two equal logits the lower index wins. */
  choices: string;
  /** In a form that only the device's `experts` reads. */
  weights: string;
}

/** The sum over a token's experts of weight × down(SiLU(gate x) × up x). The rest is as in a linear layer. */
export interface ExpertsLayer extends Mixture, Pick<LinearLayer, 'norm' | 'scale' | 'residual' | 'adapters'> {
  /** A tensor of [experts, 2 × width, hidden size], each expert's gate first. */
  gateUp: string;
  /** A tensor of [experts, hidden size, width]. */
  down: string;
  routing: Routing;
  /** `output` times the sigmoid of `gate`, which is [tokens, 1], joins the sum. */
  shared?: { output: string; gate: string };
}

export interface Operators {
  /** For the log. */
  readonly name: string;
  readonly precision: FloatType;
  /** How many tokens a block of the cache holds. */
  readonly blockSize: number;
  /** How many tokens a step should prefill. */
  readonly prefillTokens: number;
  /** Some of its kernels take no empty tensor, so a step must want the logits of one token at least. */
  readonly needsRows?: boolean;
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
  /** From the convolution to the gated norm. `projected` holds each token's queries, keys, values, gates, b and a. */
  gatedDelta(graph: ModelGraph, projected: string, layer: DeltaLayer): string;
  /** `logits` are the router's, [tokens, experts]. */
  route(graph: ModelGraph, logits: string, mixture: Mixture): Routing;
  experts(graph: ModelGraph, x: string, layer: ExpertsLayer): string;
}
