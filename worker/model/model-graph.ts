// The decoder as an ONNX graph. One run reads `length` tokens for each of `batch` adjacent slots.
//
//   token_ids     int32 [batch * length]
//   batch_shape   int64 [3]        batch, length, -1
//   last_position int32 [batch]    of each slot's last new token
//   longest       int32 []         the highest of those, plus one
//   wanted        int32 [rows]     which of token_ids get logits; may be empty
//   past.i        [batch, kv heads, capacity, head size], keys for even i and values for odd i
//   -> logits     float32 [rows, vocabulary], and present.i in the memory of past.i
import type { ModelConfig } from '../checkpoint/config.js';
import { embeddingName, headName } from '../checkpoint/weights.js';
import type { Graph } from '../onnx/graph.js';
import { type FloatType, hostTensor } from '../onnx/tensor.js';
import type { FloatLayers } from './layers.js';
import { ropeTables } from './rope.js';

/** What stays the same when the weights change. */
export interface ModelSpec {
  config: ModelConfig;
  precision: FloatType;
  /** How many tokens a slot holds. */
  capacity: number;
  quantize?: 'int8';
}

export function modelGraph(layers: FloatLayers): Graph {
  const { graph, spec } = layers;
  const { config } = spec;
  const attend = attention(layers);
  const wanted = graph.input('wanted', 'int32');

  let hidden = layers.embed(graph.input('token_ids', 'int32'));
  for (let index = 0; index < config.layers; index++) {
    const layer = `model.layers.${index}`;
    const projections = ['q', 'k', 'v'].map((part) => `${layer}.self_attn.${part}_proj`);
    const [qkv] = layers.normAndProject(hidden, `${layer}.input_layernorm`, [projections]) as [string];
    let attended = attend(qkv, index);
    if (index === config.layers - 1) {
      // The cache is complete here, so the rest serves only the positions that need logits.
      hidden = graph.op('Gather', [hidden, wanted]);
      attended = graph.op('Gather', [attended, wanted]);
    }
    hidden = graph.op('Add', [hidden, layers.project(attended, [`${layer}.self_attn.o_proj`])]);

    const groups = [[`${layer}.mlp.gate_proj`], [`${layer}.mlp.up_proj`]];
    const [gate, up] = layers.normAndProject(hidden, `${layer}.post_attention_layernorm`, groups) as [string, string];
    const silu = graph.op('Mul', [gate, graph.op('Sigmoid', [gate])]);
    hidden = graph.op('Add', [hidden, layers.project(graph.op('Mul', [silu, up]), [`${layer}.mlp.down_proj`])]);
  }
  const head = (config.tiedEmbeddings ? embeddingName : headName).replace('.weight', '');
  const [logits] = layers.normAndProject(hidden, 'model.norm', [[head]]) as [string];
  graph.output('logits', 'float32', spec.precision === 'float32' ? logits : graph.cast(logits, 'float32'));
  return graph;
}

/** Declares what all layers share, and returns a function that adds one layer's attention. */
function attention(layers: FloatLayers) {
  const { graph } = layers;
  const { config, precision, capacity } = layers.spec;
  const { heads, kvHeads, headSize } = config;
  const batchShape = graph.input('batch_shape', 'int64');
  const lengths = [graph.input('last_position', 'int32'), graph.input('longest', 'int32')];
  // The CPU has a fast kernel for one query only if the scores need no scaling. So in float32 the rotation, which both
  // queries and keys go through, carries the scale's square root.
  const prescaled = precision === 'float32';
  const { cos, sin } = ropeTables(config, capacity);
  const rope = [cos, sin]
    .map((table) => (prescaled ? table.map((value) => value * headSize ** -0.25) : table))
    .map((table) => graph.cast(graph.constant(hostTensor(table, [capacity, headSize / 2])), precision));
  const batched = (x: string) => graph.op('Reshape', [x, batchShape]);

  const withNormalizedHeads = (qkv: string, module: string) => {
    const [q, k, v] = [graph.name(), graph.name(), graph.name()];
    const split = [graph.reshape(qkv, -1, heads + 2 * kvHeads, headSize), graph.integers(heads, kvHeads, kvHeads)];
    graph.node('Split', split, [q, k, v], { axis: 1 });
    return [layers.norm(q, `${module}.q_norm`), layers.norm(k, `${module}.k_norm`), v].map(batched);
  };

  return (qkv: string, index: number): string => {
    const parts = config.qkNorm ? withNormalizedHeads(qkv, `model.layers.${index}.self_attn`) : [batched(qkv), '', ''];
    const caches = [2 * index, 2 * index + 1];
    const past = caches.map((cache) => graph.input(`past.${cache}`, precision));
    const present = caches.map((cache) => graph.declareOutput(`present.${cache}`, precision));
    const attended = graph.name();
    graph.node('com.microsoft.GroupQueryAttention', [...parts, ...past, ...lengths, ...rope], [attended, ...present], {
      num_heads: heads,
      kv_num_heads: kvHeads,
      do_rotary: 1,
      ...(prescaled && { scale: { real: 1 } }),
    });
    return graph.reshape(attended, -1, heads * headSize);
  };
}
