import { architectureOf } from '../architectures/architectures.js';
import type { ModelConfig } from '../architectures/model-config.js';
import { Program } from '../architectures/program.js';
import type { AdapterLimits } from '../devices/model-graph.js';
import type { Operators } from '../devices/operators.js';

/** What stays the same when the weights change. */
export interface ModelSpec {
  config: ModelConfig;
  operators: Operators;
  adapters?: AdapterLimits;
}

/** Runs the family's program with a device's operators. */
export function buildProgram({ config, operators, adapters }: ModelSpec): Program {
  const program = new Program(config, operators, adapters);
  const logits = architectureOf(config.modelType).build(program, config);
  const { graph } = program;
  graph.output('logits', 'float32', operators.precision === 'float32' ? logits : graph.cast(logits, 'float32'));
  return program;
}
