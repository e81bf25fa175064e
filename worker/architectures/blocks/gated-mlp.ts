import type { LinearLayer, Norm } from '../../devices/operators.js';
import type { Program } from '../program.js';

export interface GatedMlpBlock extends Pick<LinearLayer, 'activation' | 'outputNorm'> {
  /** It has gate_proj, up_proj and down_proj. */
  module: string;
  norm: Norm;
  width: number;
  bias?: boolean;
}

/** Adds down(activation(gate x) × up x) to `hidden`, where x is its norm. */
export function gatedMlp(program: Program, hidden: string, block: GatedMlpBlock): string {
  const { module, norm, width, bias, activation, outputNorm } = block;
  const { hiddenSize } = program.config;
  const outputs = { [`${module}.gate_proj`]: width, [`${module}.up_proj`]: width };
  const inner = program.linear(hidden, { inputs: hiddenSize, outputs, gated: true, activation, bias, norm });
  return program.linear(inner, {
    inputs: width,
    outputs: { [`${module}.down_proj`]: hiddenSize },
    bias,
    outputNorm,
    residual: hidden,
  });
}
