// The decoder as an ONNX graph, for every device. One run reads some spans: adjacent tokens of one sequence each.
//
//   token_ids    int32 [tokens]         the spans' tokens, one span after the other
//   bounds       int32 [spans + 1]      where each span starts in token_ids, then their number
//   starts       int32 [spans]          the position of each span's first token in its sequence
//   block_table  int32 [spans, width]   the blocks of each span's sequence, in order
//   reach        int32 [3]              always on the host: at least the longest span's length, then an upper and a
//                                       lower bound on the longest sequence's. A GPU sizes its kernels by them.
//   wanted       int32 [rows]           which of token_ids get logits; may be empty
//   slots        int32 [tokens]         only with adapters: each token's slot, or 0 for the base model
//   keys.i, values.i                    each layer's cache, which is written in place
//   cos, sin     [positions, head size / 2]
//   and the weights, and the adapters
//   -> logits    float32 [rows, vocabulary]
import type { ModelConfig } from '../../architectures/config.js';
import { type AdapterLimits, ModelGraph, type Operators } from '../../devices/operators.js';
import { embeddingName, headName, weightShapes } from '../weights/weights.js';

export const cacheNames = (layer: number): [string, string] => [`keys.${layer}`, `values.${layer}`];

export function modelGraph(config: ModelConfig, operators: Operators, adapterLimits?: AdapterLimits): ModelGraph {
  const { heads, kvHeads, headSize, normEpsilon: epsilon } = config;
  const { precision, blockSize } = operators;
  const graph = new ModelGraph(weightShapes(config), adapterLimits);
  const norm = (module: string) => ({ module, epsilon });
  const wanted = graph.input('wanted', 'int32', ['rows']);
  const paging = {
    bounds: graph.input('bounds', 'int32', ['bounds']),
    starts: graph.input('starts', 'int32', ['spans']),
    blockTable: graph.input('block_table', 'int32', ['spans', 'width']),
    reach: graph.input('reach', 'int32', [3]),
  };
  const table = (name: string) => graph.input(name, precision, ['positions', headSize / 2]);
  const rotation: [string, string] = [table('cos'), table('sin')];

  const slots = adapterLimits && graph.input('slots', 'int32', ['tokens']);
  let adapters = slots && operators.chooseAdapters(graph, slots);

  let hidden = operators.embed(graph, graph.input('token_ids', 'int32', ['tokens']), embeddingName);
  for (let index = 0; index < config.layers; index++) {
    const [layer, caches] = [`model.layers.${index}`, cacheNames(index)];
    for (const cache of caches) graph.input(cache, precision, ['blocks', blockSize, kvHeads, headSize]);

    const qkv = operators.linear(graph, hidden, {
      modules: ['q', 'k', 'v'].map((part) => `${layer}.self_attn.${part}_proj`),
      norm: norm(`${layer}.input_layernorm`),
      adapters,
    });
    let attended = operators.attention(graph, qkv, {
      ...paging,
      heads,
      kvHeads,
      headSize,
      caches,
      window: config.windows?.[index] ?? 0,
      rotation: config.unrotatedLayers?.includes(index) ? undefined : rotation,
      norms: config.qkNorm
        ? { modules: [`${layer}.self_attn.q_norm`, `${layer}.self_attn.k_norm`], epsilon }
        : undefined,
    });
    if (index === config.layers - 1) {
      // The cache is complete here, so the rest serves only the positions that need logits.
      hidden = graph.op('Gather', [hidden, wanted]);
      attended = graph.op('Gather', [attended, wanted]);
      adapters = slots && operators.chooseAdapters(graph, graph.op('Gather', [slots, wanted]));
    }
    hidden = operators.linear(graph, attended, { modules: [`${layer}.self_attn.o_proj`], residual: hidden, adapters });

    const inner = operators.linear(graph, hidden, {
      modules: [`${layer}.mlp.gate_proj`, `${layer}.mlp.up_proj`],
      gated: true,
      norm: norm(`${layer}.post_attention_layernorm`),
      adapters,
    });
    hidden = operators.linear(graph, inner, { modules: [`${layer}.mlp.down_proj`], residual: hidden, adapters });
  }
  const head = headName.replace('.weight', '');
  const logits = operators.linear(graph, hidden, { modules: [head], norm: norm('model.norm') });
  graph.output('logits', 'float32', precision === 'float32' ? logits : graph.cast(logits, 'float32'));
  return graph;
}
