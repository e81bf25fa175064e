import type { DeltaShape, Norm } from '../../devices/operators.js';
import type { Program } from '../program.js';

export interface GatedDeltaBlock extends DeltaShape {
  /** It has the four in_proj's, conv1d, A_log, dt_bias, norm and out_proj. */
  module: string;
  norm: Norm;
}

/** Adds linear attention by the gated delta rule to `hidden`. What a sequence keeps for it does not grow. */
export function gatedDelta(program: Program, hidden: string, { module, norm, ...shape }: GatedDeltaBlock): string {
  const { config, graph, operators } = program;
  const { keyHeads, valueHeads, keySize, valueSize, taps } = shape;
  const values = valueHeads * valueSize;
  const channels = 2 * keyHeads * keySize + values;
  const projected = program.linear(hidden, {
    inputs: config.hiddenSize,
    outputs: {
      [`${module}.in_proj_qkv`]: channels,
      [`${module}.in_proj_z`]: values,
      [`${module}.in_proj_b`]: valueHeads,
      [`${module}.in_proj_a`]: valueHeads,
    },
    norm,
  });

  const mixed = operators.gatedDelta(graph, projected, {
    ...shape,
    ...program.stateRows(),
    bounds: program.paging.bounds,
    history: program.state(`${module}.history`, {
      kind: 'fixed',
      type: operators.precision,
      shape: [channels, taps - 1],
    }),
    memory: program.state(`${module}.memory`, {
      kind: 'fixed',
      type: 'float32',
      shape: [valueHeads, valueSize, keySize],
    }),
    convolution: program.tensor(`${module}.conv1d.weight`, [channels, 1, taps]),
    logRates: program.tensor(`${module}.A_log`, [valueHeads], { mayBeZero: true }),
    stepBiases: program.tensor(`${module}.dt_bias`, [valueHeads], { mayBeZero: true }),
    norm: program.norm(`${module}.norm`, { size: valueSize }),
  });
  const outputs = { [`${module}.out_proj`]: config.hiddenSize };
  return program.linear(mixed, { inputs: values, outputs, residual: hidden });
}
