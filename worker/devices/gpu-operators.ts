// A GPU's operators, which are onnxruntime's own. They round where transformers does in a 16-bit type.

import { type FloatType, hostTensor } from '../ground/onnx/tensor.js';
import type { OperatorChoice, OperatorOptions } from './device.js';
import { type AdapterLimits, adapterTensors, type ModelGraph } from './model-graph.js';
import type { AttentionLayer, LinearLayer, Operators } from './operators.js';

/** What differs between GPUs. */
export interface GpuLimits extends Pick<Operators, 'blockSize' | 'prefillTokens'> {
  /** The longest span for which attention with a sliding window is right, if there is a limit. */
  longestWindowedSpan?: number;
}

export function gpuOperators(precision: FloatType, limits: GpuLimits, { quantize }: OperatorOptions): OperatorChoice {
  if (quantize) throw new Error(`--quantize ${quantize} works only with --device cpu.`);
  return { operators: new GpuOperators(precision, limits) };
}

class GpuOperators implements Operators {
  readonly name = 'onnxruntime';
  readonly needsRows = true;
  readonly blockSize: number;
  readonly prefillTokens: number;

  constructor(
    readonly precision: FloatType,
    private readonly limits: GpuLimits,
  ) {
    this.blockSize = limits.blockSize;
    this.prefillTokens = limits.prefillTokens;
  }

  embed(graph: ModelGraph, tokenIds: string, tensor: string): string {
    return graph.op('Gather', [graph.parameter([tensor], this.precision), tokenIds]);
  }

  /** For each token and each row of the stacked matrices, whether the row is its adapter's. */
  chooseAdapters(graph: ModelGraph, slots: string): string {
    const { count, rank } = graph.adapterLimits as AdapterLimits;
    const owners = Int32Array.from({ length: count * rank }, (_, row) => Math.floor(row / rank) + 1);
    return graph.op('Equal', [graph.reshape(slots, -1, 1), graph.constant(hostTensor(owners))]);
  }

  linear(graph: ModelGraph, x: string, { modules, gated, norm, residual, adapters }: LinearLayer): string {
    const attributes = { axis: -1, epsilon: { real: norm?.epsilon ?? 0 } };
    const input = norm
      ? graph.op('SimplifiedLayerNormalization', [x, this.weight(graph, [norm.module])], attributes)
      : x;
    const project = (group: string[]) => {
      const inputs = [input, this.weight(graph, group), graph.bias(group, this.precision)];
      const base = graph.op('Gemm', inputs.filter(Boolean), { transB: 1 });
      if (!adapters) return base;
      const changes = group.map((module) => this.change(graph, input, module, adapters));
      return graph.op('Add', [
        base,
        changes.length > 1 ? graph.op('Concat', changes, { axis: 1 }) : (changes[0] as string),
      ]);
    };
    let y = project(gated ? modules.slice(0, 1) : modules);
    if (gated) {
      const gate = graph.cast(y, 'float32');
      const silu = graph.cast(graph.op('Mul', [gate, graph.op('Sigmoid', [gate])]), this.precision);
      y = graph.op('Mul', [silu, project(modules.slice(1))]);
    }
    return residual ? graph.op('Add', [residual, y]) : y;
  }

  gatedDelta(): string {
    throw new Error('The gated delta rule runs only on the CPU.');
  }

  attention(graph: ModelGraph, qkv: string, layer: AttentionLayer): string {
    const { caches, norms, rotation, window } = layer;
    if (layer.gated || layer.scale || layer.rotarySize) throw new Error('This attention runs only on the CPU.');
    if (window) graph.longestSpan = this.limits.longestWindowedSpan ?? Infinity;
    const gains = norms?.modules.map((module) => this.weight(graph, [module])) ?? ['', ''];
    const paging = [layer.bounds, layer.starts, layer.blockTable];
    const inputs = [
      qkv,
      '',
      '',
      ...caches,
      ...paging,
      ...(rotation ?? ['', '']),
      '',
      '',
      ...gains,
      '',
      '',
      layer.reach,
    ];
    const output = graph.name();
    const outputs = [output, ...caches.map((cache) => graph.update(cache, this.precision))];
    graph.node('com.microsoft.PagedAttention', inputs, outputs, {
      num_heads: layer.heads,
      kv_num_heads: layer.kvHeads,
      do_rotary: Number(Boolean(rotation)),
      ...(window && { local_window_size: window }),
      ...(norms && { qk_norm_epsilon: { real: norms.epsilon } }),
    });
    return output;
  }

  route(): never {
    throw new Error('A mixture of experts runs only on the CPU.');
  }

  experts(): never {
    return this.route();
  }

  /** Every adapter's rank is computed, and all but the token's own are dropped. A product would keep their overflows. */
  private change(graph: ModelGraph, x: string, module: string, own: string): string {
    const { count, rank } = graph.adapterLimits as AdapterLimits;
    const [outputs = 0, inputs = 0] = graph.shapeOf(`${module}.weight`);
    const [a, b] = adapterTensors(module);
    graph.adapted.set(module, { tensors: [module], form: this.precision });
    const middle = graph.op('Gemm', [x, graph.adapterInput(a, this.precision, [count * rank, inputs])], { transB: 1 });
    const zero = graph.constant({ type: this.precision, shape: [], data: new Uint8Array(2) });
    const kept = graph.op('Where', [own, middle, zero]);
    return graph.op('Gemm', [kept, graph.adapterInput(b, this.precision, [count * rank, outputs])]);
  }

  private weight(graph: ModelGraph, modules: string[]): string {
    return graph.parameter(
      modules.map((module) => `${module}.weight`),
      this.precision,
    );
  }
}
