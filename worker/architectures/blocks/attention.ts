import type { AttentionLayer, Norm } from '../../devices/operators.js';
import type { Program } from '../program.js';

export interface AttentionBlock extends Partial<Pick<AttentionLayer, 'window' | 'rotation' | 'gated' | 'scale'>> {
  /** It has q_proj, k_proj, v_proj and o_proj. */
  module: string;
  norm: Norm;
  qkvBias?: boolean;
  outputBias?: boolean;
  /** Queries and keys are normalized for each head, by q_norm and k_norm. */
  headNorms?: { offset?: number };
  /** Of what the block adds. */
  outputNorm?: Norm;
  /** Multiplies what the block adds. */
  outputScale?: number;
  /** Nothing after this block needs the tokens that get no logits. */
  last?: boolean;
}

/** Adds causal attention over the sequence's paged keys and values to `hidden`. */
export function attention(program: Program, hidden: string, block: AttentionBlock): string {
  const { config, graph, operators } = program;
  const { hiddenSize, heads, kvHeads, headSize } = config;
  const { module, norm, headNorms, window = 0, rotation, gated, scale } = block;
  const qkv = program.linear(hidden, {
    inputs: hiddenSize,
    outputs: {
      [`${module}.q_proj`]: heads * headSize * (gated ? 2 : 1),
      [`${module}.k_proj`]: kvHeads * headSize,
      [`${module}.v_proj`]: kvHeads * headSize,
    },
    bias: block.qkvBias,
    norm,
  });

  const cache = (name: string) =>
    program.state(`${module}.${name}`, { kind: 'paged', type: operators.precision, shape: [kvHeads, headSize] });
  const headNorm = (name: string) => program.norm(`${module}.${name}`, { ...headNorms, size: headSize }).module;
  const attended = operators.attention(graph, qkv, {
    ...program.paging,
    heads,
    kvHeads,
    headSize,
    window,
    rotation,
    rotarySize: config.rotarySize,
    gated,
    scale,
    caches: [cache('keys'), cache('values')],
    norms: headNorms && { modules: [headNorm('q_norm'), headNorm('k_norm')], epsilon: config.normEpsilon },
  });

  const [residual, rows] = block.last ? program.narrow(hidden, attended) : [hidden, attended];
  const outputs = { [`${module}.o_proj`]: hiddenSize };
  return program.linear(rows, {
    inputs: heads * headSize,
    outputs,
    bias: block.outputBias,
    scale: block.outputScale,
    outputNorm: block.outputNorm,
    residual,
  });
}
