// onnxruntime's stateful operators take one row of state for each span. So a step gathers its rows, and scatters them back.
import type { FloatType } from '../../ground/onnx/tensor.js';
import type { DeltaLayer } from '../operators.js';
import type { Arithmetic } from './arithmetic.js';

export function gatedDelta(arithmetic: Arithmetic, projected: string, layer: DeltaLayer): string {
  const { graph, precision } = arithmetic;
  const { keyHeads, valueHeads, keySize, valueSize, bounds, norm } = layer;
  const width = valueHeads * valueSize;
  const channels = 2 * keyHeads * keySize + width;
  const [qkv, gates, b, a] = arithmetic.split(projected, channels, width, valueHeads, valueHeads);

  const targets = graph.cast(graph.reshape(layer.statesTo, -1, 1), 'int64');
  const stateful = (state: string, type: FloatType, node: (before: string, outputs: string[]) => void) => {
    const output = graph.name();
    const after = graph.name();
    node(graph.op('Gather', [state, layer.statesFrom]), [output, after]);
    graph.node('ScatterND', [state, targets, after], [graph.update(state, type)]);
    return output;
  };

  const convolved = stateful(layer.history, precision, (history, outputs) => {
    const inputs = [qkv, graph.parameter([layer.convolution], precision), bounds, '', history];
    graph.node('com.microsoft.VarlenCausalConvWithState', inputs, outputs, { activation: 'silu' });
  });
  const mixed = stateful(layer.memory, 'float32', (memory, outputs) => {
    const rates = [a, b].map((each) => graph.cast(each, 'float32'));
    const constants = [layer.logRates, layer.stepBiases].map((tensor) => graph.parameter([tensor], 'float32'));
    graph.node('com.microsoft.GatedDeltaNet', [convolved, '', '', bounds, ...rates, memory, ...constants], outputs, {
      gate_activation: 'qwen',
      beta_activation: 'sigmoid',
      qk_l2_norm: 1,
    });
  });
  const inputs = [graph.reshape(mixed, -1, width), arithmetic.weight([norm.module]), gates];
  return graph.op('com.microsoft.GatedRMSNorm', inputs, { epsilon: { real: norm.epsilon } });
}
