// onnxruntime's MoE chooses experts by itself, and does not say which. So the graph chooses first, and gives it logits
// that leave it no other choice.
import { hostTensor } from '../../ground/onnx/tensor.js';
import type { ExpertsLayer, Mixture, Routing } from '../operators.js';
import type { Arithmetic } from './arithmetic.js';

/** Fits in float16. An expert with this logit weighs nothing beside one with a logit that a router could give. */
const excluded = -30_000;

/** The `weights` are those logits in float32. Unless `normalized`, a last column has the chosen ones' share of the softmax. */
export function route({ graph }: Arithmetic, logits: string, { experts, perToken, normalized }: Mixture): Routing {
  const wide = graph.cast(logits, 'float32');
  const best = graph.name();
  graph.node('TopK', [wide, graph.integers(perToken)], [graph.name(), best], { axis: -1 });
  const numbers = graph.constant(hostTensor(Int32Array.from(Array(experts).keys())));
  // WebGPU has no cast from int64.
  const choices = graph.op('Gather', [numbers, best]);

  const hits = graph.cast(graph.op('Equal', [graph.reshape(choices, -1, perToken, 1), numbers]), 'float32');
  const chosen = graph.op('ReduceSum', [hits, graph.integers(1)], { keepdims: 0 });
  const kept = graph.op('Where', [graph.op('Greater', [chosen, graph.scalar(0)]), wide, graph.scalar(excluded)]);
  if (normalized) return { choices, weights: kept };
  const shares = graph.op('Mul', [graph.op('Softmax', [wide], { axis: -1 }), chosen]);
  return {
    choices,
    weights: graph.op('Concat', [kept, graph.op('ReduceSum', [shares, graph.integers(1)])], { axis: 1 }),
  };
}

export function experts(arithmetic: Arithmetic, x: string, layer: ExpertsLayer): string {
  const { graph, precision } = arithmetic;
  const { routing, normalized, shared } = layer;
  const [logits, share] = normalized ? [routing.weights] : arithmetic.split(routing.weights, layer.experts, 1);
  const inputs = [
    arithmetic.normalize(x, layer.norm),
    graph.cast(logits, precision),
    graph.parameter([layer.gateUp], precision, { interleaved: true }),
    '',
    graph.parameter([layer.down], precision),
  ];
  let y = graph.op('com.microsoft.MoE', inputs, {
    k: layer.perToken,
    normalize_routing_weights: 1,
    activation_type: 'swiglu',
    swiglu_fusion: 1,
    activation_alpha: { real: 1 },
    activation_beta: { real: 0 },
  });
  if (share) y = arithmetic.widely(y, (wide) => graph.op('Mul', [wide, share]));
  if (shared) y = graph.op('Add', [y, arithmetic.behindGate(shared.output, shared.gate)]);
  return arithmetic.finish(y, layer);
}
