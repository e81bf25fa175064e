import type { AttentionLayer } from '../operators.js';
import type { Arithmetic } from './arithmetic.js';

/** What PagedAttention gets. With no keys and values, all are in `queries`. The empty name leaves an input out. */
interface Parts {
  queries: string;
  keys?: string;
  values?: string;
  /** Of the norms that it is to apply itself. */
  gains?: string[];
  gates?: string;
}

/** How much of a head PagedAttention rotates follows from the width of the tables. */
export function attention(arithmetic: Arithmetic, qkv: string, layer: AttentionLayer): string {
  const { graph, precision } = arithmetic;
  const { caches, norms, rotation, scale, window } = layer;
  if ((layer.rotarySize ?? 0) % 16) {
    throw new Error(`This model rotates ${layer.rotarySize} values of a head, but a GPU only multiples of 16.`);
  }
  const apart = layer.gated || norms?.modules.some((module) => arithmetic.hasWideGain(module));
  const parts: Parts = apart
    ? takeApart(arithmetic, qkv, layer)
    : { queries: qkv, gains: norms?.modules.map((module) => arithmetic.weight([module])) };
  const inputs = [
    parts.queries,
    parts.keys ?? '',
    parts.values ?? '',
    ...caches,
    layer.bounds,
    layer.starts,
    layer.blockTable,
    ...(rotation ?? ['', '']),
    '',
    '',
    ...(parts.gains ?? ['', '']),
    '',
    '',
    layer.reach,
  ];
  const output = graph.name();
  const outputs = [output, ...caches.map((cache) => graph.update(cache, precision))];
  graph.node('com.microsoft.PagedAttention', inputs, outputs, {
    num_heads: layer.heads,
    kv_num_heads: layer.kvHeads,
    do_rotary: Number(Boolean(rotation)),
    ...(scale && { scale: { real: scale } }),
    ...(window && { local_window_size: window }),
    ...(norms && parts.gains && { qk_norm_epsilon: { real: norms.epsilon } }),
  });
  return parts.gates ? arithmetic.behindGate(output, parts.gates) : output;
}

/** For what PagedAttention cannot do: gates among the queries, and norms in float32. */
function takeApart(arithmetic: Arithmetic, qkv: string, layer: AttentionLayer): Parts {
  const { graph } = arithmetic;
  const { heads, kvHeads, headSize, gated, norms } = layer;
  const kvWidth = kvHeads * headSize;
  const [first, keys, values] = arithmetic.split(qkv, heads * headSize * (gated ? 2 : 1), kvWidth, kvWidth);
  const [queries, gates] = gated
    ? arithmetic.split(graph.reshape(first, -1, 2 * headSize), headSize, headSize)
    : [first];
  const normalized = (x: string, width: number, module?: string) => {
    const norm = norms && module ? { module, epsilon: norms.epsilon } : undefined;
    return graph.reshape(arithmetic.normalize(graph.reshape(x, -1, headSize), norm), -1, width);
  };
  return {
    queries: normalized(queries, heads * headSize, norms?.modules[0]),
    keys: normalized(keys, kvWidth, norms?.modules[1]),
    values,
    gates: gates && graph.reshape(gates, -1, heads * headSize),
  };
}
