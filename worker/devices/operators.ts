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
  /** There are two modules, and the output is SiLU of the first's times the second's. */
  gated?: boolean;
  /** An RMS norm that the input goes through first. */
  norm?: Norm;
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
}
