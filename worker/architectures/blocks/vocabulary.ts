// The two ends of a model: from token IDs to the hidden state, and from that to logits.
import type { Norm } from '../../devices/operators.js';
import type { Program } from '../program.js';

const headModule = 'lm_head';
export const embeddingName = 'model.embed_tokens.weight';
export const headName = `${headModule}.weight`;

export function embed(program: Program, { scale = 1 } = {}): string {
  const { config, graph, operators, tokenIds } = program;
  const rows = operators.embed(graph, tokenIds, program.tensor(embeddingName, [config.vocabSize, config.hiddenSize]));
  return scale === 1 ? rows : graph.op('Mul', [rows, graph.cast(graph.scalar(scale), operators.precision)]);
}

/** Every model has a head of its own here, since an update may untie it. */
export function head(program: Program, hidden: string, { norm, scale }: { norm: Norm; scale?: number }): string {
  const { hiddenSize, vocabSize } = program.config;
  const [rows] = program.narrow(hidden);
  return program.linear(rows, {
    inputs: hiddenSize,
    outputs: { [headModule]: vocabSize },
    norm,
    scale,
    adaptable: false,
  });
}
