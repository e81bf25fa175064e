// The CPU's operators. Each is one node, which does the small steps around it while its data is in the cache.
import type { CustomOperator } from '../../ground/onnx/custom-operators.js';
import { customDomain } from '../../ground/onnx/graph.js';
import { hostTensor } from '../../ground/onnx/tensor.js';
import type { ModelGraph, Parameter } from '../model-graph.js';
import type {
  AttentionLayer,
  DeltaLayer,
  ExpertsLayer,
  LinearLayer,
  Mixture,
  Norm,
  Operators,
  Routing,
} from '../operators.js';
import { blockSize, type Kernels } from './kernels.js';
import { nativeKernels } from './native-kernels.js';
import { typescriptKernels } from './typescript-kernels.js';

/** Without a library, the TypeScript kernels. */
export function kernelsOf(library: string | undefined): Kernels {
  return library ? nativeKernels(library) : typescriptKernels;
}

const floats = (count: number) => Array<'float32'>(count).fill('float32');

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
    const { embed, linear, attention, gatedDelta, route, experts } = kernelsOf(library);
    // The TypeScript kernels are slow, and a step must end well before `--step-timeout`.
    this.prefillTokens = library ? 256 : 16;
    this.custom = [
      { name: 'Embed', inputs: ['int32', 'uint8'], outputs: floats(1), compute: embed },
      {
        name: 'Linear',
        inputs: ['float32', 'uint8', ...floats(4), 'int32', 'uint8', 'float32'],
        outputs: floats(2),
        compute: linear,
      },
      {
        name: 'Attention',
        inputs: [...floats(3), 'int32', 'int32', 'int32', ...floats(5)],
        outputs: floats(2),
        compute: attention,
      },
      {
        name: 'GatedDelta',
        inputs: [...floats(3), 'int32', 'int32', 'int32', ...floats(5)],
        outputs: floats(2),
        compute: gatedDelta,
      },
      { name: 'Route', inputs: ['float32', 'int32'], outputs: ['int32', 'float32'], compute: route },
      {
        name: 'Experts',
        inputs: ['float32', 'uint8', 'uint8', 'int32', ...floats(6), 'int32', 'uint8', 'uint8'],
        outputs: floats(2),
        compute: experts,
      },
    ];
  }

  embed(graph: ModelGraph, tokenIds: string, tensor: string): string {
    return graph.op(`${customDomain}.Embed`, [tokenIds, graph.parameter([tensor], { gated: false, quantized: false })]);
  }

  chooseAdapters(_: ModelGraph, slots: string): string {
    return slots;
  }

  linear(graph: ModelGraph, x: string, layer: LinearLayer): string {
    const { modules, gated = false, norm, outputNorm, scale = 1, residual = '', adapters = '' } = layer;
    const form = { gated, quantized: this.quantized && !layer.exact };
    const tensors = modules.map((module) => `${module}.weight`);
    const settings = [norm?.epsilon ?? 0, scale, Number(layer.activation === 'gelu'), outputNorm?.epsilon ?? 0];
    return withScratch(graph, 'Linear', [
      x,
      graph.parameter(tensors, form),
      graph.constant(hostTensor(Float32Array.from(settings))),
      gainOf(graph, norm),
      graph.bias(modules, 'float32'),
      residual,
      adapters,
      adapters && adapterTable(graph, modules, form),
      gainOf(graph, outputNorm),
    ]);
  }

  route(graph: ModelGraph, logits: string, { experts, perToken, normalized }: Mixture): Routing {
    const routing = { choices: graph.name(), weights: graph.name() };
    const settings = graph.constant(hostTensor(Int32Array.of(experts, perToken, Number(normalized))));
    graph.node(`${customDomain}.Route`, [logits, settings], [routing.choices, routing.weights]);
    return routing;
  }

  experts(graph: ModelGraph, x: string, layer: ExpertsLayer): string {
    const { gateUp, down, routing, norm, scale = 1, residual = '', shared, adapters = '' } = layer;
    const gated = { gated: true, quantized: this.quantized };
    const plain = { ...gated, gated: false };
    return withScratch(graph, 'Experts', [
      x,
      graph.parameter([gateUp], gated),
      graph.parameter([down], plain),
      routing.choices,
      routing.weights,
      graph.constant(hostTensor(Float32Array.of(norm?.epsilon ?? 0, scale))),
      gainOf(graph, norm),
      residual,
      shared?.output ?? '',
      shared?.gate ?? '',
      adapters,
      adapters && adapterTable(graph, [gateUp], gated),
      adapters && adapterTable(graph, [down], plain),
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

const gainOf = (graph: ModelGraph, norm?: Norm) => (norm ? graph.parameter([`${norm.module}.weight`], 'float32') : '');

/** Each slot, 0 included, has the addresses of its two matrices. */
function adapterTable(graph: ModelGraph, modules: string[], form: Parameter['form']): string {
  const name = `${modules.join('+')}.adapters`;
  graph.adapted.set(name, { tensors: modules, form });
  return graph.adapterInput(name, 'uint8', [(graph.adapterLimits?.count ?? 0) + 1, 16]);
}

function withScratch(graph: ModelGraph, operator: string, inputs: string[]): string {
  const output = graph.name();
  graph.node(`${customDomain}.${operator}`, inputs, [output, graph.name()]);
  return output;
}
