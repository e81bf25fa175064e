// The CPU's operators. Each is one node, which does the small steps around it while its data is in the cache.
import type { CustomOperator } from '../../ground/onnx/custom-operators.js';
import { customDomain } from '../../ground/onnx/graph.js';
import { type ElementType, hostTensor } from '../../ground/onnx/tensor.js';
import type { ModelGraph } from '../model-graph.js';
import type { AttentionLayer, DeltaLayer, LinearLayer, Operators } from '../operators.js';
import { blockSize, type Kernels } from './kernels.js';
import { nativeKernels } from './native-kernels.js';
import { typescriptKernels } from './typescript-kernels.js';

/** Without a library, the TypeScript kernels. */
export function kernelsOf(library: string | undefined): Kernels {
  return library ? nativeKernels(library) : typescriptKernels;
}

const floats = (count: number) => Array<ElementType>(count).fill('float32');

export class CpuOperators implements Operators {
  readonly precision = 'float32';
  readonly blockSize = blockSize;
  readonly prefillTokens: number;
  readonly custom: CustomOperator[];

  constructor(
    readonly name: string,
    readonly library: string | undefined,
    private readonly quantized = false,
  ) {
    const { embed, linear, attention, gatedDelta } = kernelsOf(library);
    // The TypeScript kernels are slow, and a step must end well before `--step-timeout`.
    this.prefillTokens = library ? 256 : 16;
    this.custom = [
      { name: 'Embed', inputs: ['int32', 'uint8'], outputs: 1, compute: embed },
      { name: 'Linear', inputs: ['float32', 'uint8', ...floats(4), 'int32', 'uint8'], outputs: 2, compute: linear },
      {
        name: 'Attention',
        inputs: [...floats(3), 'int32', 'int32', 'int32', ...floats(5)],
        outputs: 2,
        compute: attention,
      },
      {
        name: 'GatedDelta',
        inputs: [...floats(3), 'int32', 'int32', 'int32', ...floats(5)],
        outputs: 2,
        compute: gatedDelta,
      },
    ];
  }

  embed(graph: ModelGraph, tokenIds: string, tensor: string): string {
    return graph.op(`${customDomain}.Embed`, [tokenIds, graph.parameter([tensor], { gated: false, quantized: false })]);
  }

  chooseAdapters(_: ModelGraph, slots: string): string {
    return slots;
  }

  linear(graph: ModelGraph, x: string, { modules, gated = false, norm, residual = '', adapters }: LinearLayer): string {
    const [name, form] = [`${modules.join('+')}.adapters`, { gated, quantized: this.quantized }];
    if (adapters) graph.adapted.set(name, { tensors: modules, form });
    // Each slot, 0 included, has the addresses of its two matrices.
    const table = adapters && graph.adapterInput(name, 'uint8', [(graph.adapterLimits?.count ?? 0) + 1, 16]);
    const tensors = modules.map((module) => `${module}.weight`);
    return withScratch(graph, 'Linear', [
      x,
      graph.parameter(tensors, form),
      graph.constant(hostTensor(Float32Array.of(norm?.epsilon ?? 0, 1))),
      norm ? graph.parameter([`${norm.module}.weight`], 'float32') : '',
      graph.bias(modules, 'float32'),
      residual,
      adapters ?? '',
      table ?? '',
    ]);
  }

  attention(graph: ModelGraph, qkv: string, layer: AttentionLayer): string {
    const { heads, kvHeads, headSize, window, norms, scale = 0, rotarySize = headSize, gated = false } = layer;
    const settings = [heads, kvHeads, headSize, window, norms?.epsilon ?? 0, scale, rotarySize, Number(gated)];
    return withScratch(graph, 'Attention', [
      qkv,
      ...layer.caches,
      layer.bounds,
      layer.starts,
      layer.blockTable,
      graph.constant(hostTensor(Float32Array.from(settings))),
      ...(layer.rotation ?? ['', '']),
      ...(norms?.modules.map((module) => graph.parameter([`${module}.weight`], 'float32')) ?? ['', '']),
    ]);
  }

  gatedDelta(graph: ModelGraph, projected: string, layer: DeltaLayer): string {
    const { keyHeads, valueHeads, keySize, valueSize, taps, norm } = layer;
    const tensors = [layer.convolution, layer.logRates, layer.stepBiases, `${norm.module}.weight`];
    return withScratch(graph, 'GatedDelta', [
      projected,
      layer.history,
      layer.memory,
      layer.bounds,
      layer.statesFrom,
      layer.statesTo,
      graph.constant(hostTensor(Float32Array.of(keyHeads, valueHeads, keySize, valueSize, taps, norm.epsilon))),
      ...tensors.map((tensor) => graph.parameter([tensor], 'float32')),
    ]);
  }
}

function withScratch(graph: ModelGraph, operator: string, inputs: string[]): string {
  const output = graph.name();
  graph.node(`${customDomain}.${operator}`, inputs, [output, graph.name()]);
  return output;
}
