// A GPU's operators, which are onnxruntime's own. CUDA and WebGPU have the same.
import type { FloatType } from '../../ground/onnx/tensor.js';
import type { OperatorChoice, OperatorOptions } from '../device.js';
import type { ModelGraph } from '../model-graph.js';
import type { Operators } from '../operators.js';
import { Arithmetic } from './arithmetic.js';
import { attention } from './attention.js';
import { experts, route } from './experts.js';
import { gatedDelta } from './gated-delta.js';
import { chooseAdapters, linear } from './linear.js';

/** What differs between GPUs. */
export interface GpuLimits extends Pick<Operators, 'blockSize' | 'prefillTokens'> {
  /** The longest span for which attention with a sliding window is right, if there is a limit. */
  longestWindowedSpan?: number;
}

export function gpuOperators(precision: FloatType, limits: GpuLimits, { quantize }: OperatorOptions): OperatorChoice {
  if (quantize) throw new Error(`--quantize ${quantize} works only with --device cpu.`);
  const on = (graph: ModelGraph) => new Arithmetic(graph, precision);
  const operators: Operators = {
    name: 'onnxruntime',
    precision,
    blockSize: limits.blockSize,
    prefillTokens: limits.prefillTokens,
    needsRows: true,
    embed: (graph, tokenIds, tensor) => graph.op('Gather', [graph.parameter([tensor], precision), tokenIds]),
    chooseAdapters,
    linear: (graph, x, layer) => linear(on(graph), x, layer),
    attention(graph, qkv, layer) {
      if (layer.window) graph.longestSpan = limits.longestWindowedSpan ?? Infinity;
      return attention(on(graph), qkv, layer);
    },
    route: (graph, logits, mixture) => route(on(graph), logits, mixture),
    experts: (graph, x, layer) => experts(on(graph), x, layer),
    gatedDelta: (graph, projected, layer) => gatedDelta(on(graph), projected, layer),
  };
  return { operators };
}
