import { hostTensor } from '../../ground/onnx/tensor.js';
import { type AdapterLimits, adapterTensors, type ModelGraph } from '../model-graph.js';
import type { LinearLayer } from '../operators.js';
import type { Arithmetic } from './arithmetic.js';

/** For each token and each row of the stacked matrices, whether the row is its adapter's. */
export function chooseAdapters(graph: ModelGraph, slots: string): string {
  const { count, rank } = graph.adapterLimits as AdapterLimits;
  const owners = Int32Array.from({ length: count * rank }, (_, row) => Math.floor(row / rank) + 1);
  return graph.op('Equal', [graph.reshape(slots, -1, 1), graph.constant(hostTensor(owners))]);
}

export function linear(arithmetic: Arithmetic, x: string, layer: LinearLayer): string {
  const { graph, precision } = arithmetic;
  const { modules, gated, adapters } = layer;
  const input = arithmetic.normalize(x, layer.norm);
  const project = (group: string[]) => {
    const inputs = [input, arithmetic.weight(group), graph.bias(group, precision)];
    const base = graph.op('Gemm', inputs.filter(Boolean), { transB: 1 });
    if (!adapters) return base;
    const changes = group.map((module) => change(arithmetic, input, module, adapters));
    const all = changes.length > 1 ? graph.op('Concat', changes, { axis: 1 }) : (changes[0] as string);
    return graph.op('Add', [base, all]);
  };
  const activate = (gate: string) =>
    layer.activation === 'gelu'
      ? graph.op('Gelu', [gate], { approximate: 'tanh' })
      : graph.op('Mul', [gate, graph.op('Sigmoid', [gate])]);
  const y = gated
    ? graph.op('Mul', [arithmetic.widely(project(modules.slice(0, 1)), activate), project(modules.slice(1))])
    : project(modules);
  return arithmetic.finish(y, layer);
}

/** Every adapter's rank is computed, and all but the token's own are dropped. A product would keep their overflows. */
function change({ graph, precision }: Arithmetic, x: string, module: string, own: string): string {
  const { count, rank } = graph.adapterLimits as AdapterLimits;
  const [outputs = 0, inputs = 0] = graph.shapeOf(`${module}.weight`);
  const [a, b] = adapterTensors(module);
  graph.adapted.set(module, { tensors: [module], form: precision });
  const middle = graph.op('Gemm', [x, graph.adapterInput(a, precision, [count * rank, inputs])], { transB: 1 });
  const zero = graph.constant({ type: precision, shape: [], data: new Uint8Array(2) });
  const kept = graph.op('Where', [own, middle, zero]);
  return graph.op('Gemm', [kept, graph.adapterInput(b, precision, [count * rank, outputs])]);
}
