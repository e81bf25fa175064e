// A mixture of experts, in place of a layer's MLP.
import type { DeclaredTensor } from '../../devices/model-graph.js';
import type { Mixture, Norm } from '../../devices/operators.js';
import type { Program } from '../program.js';

export interface ExpertsBlock extends Mixture {
  /** The layer's number. */
  index: number;
  /** It has `experts`, and the `router`. */
  module: string;
  router: string;
  /** The published names of its tensors, unless each expert has a gate_proj, up_proj and down_proj of its own. */
  published?: Record<'router' | 'gateUp' | 'down', string>;
  norm: Norm;
  /** Of one expert. */
  width: number;
  /** The width of a shared_expert that every token goes through, behind a shared_expert_gate. */
  sharedWidth?: number;
  /** Multiplies what the block adds. */
  scale?: number;
}

/** Adds the weighted sum of each token's experts to `hidden`. Each is a gated MLP of its norm. */
export function experts(program: Program, hidden: string, block: ExpertsBlock): string {
  const { config, graph, operators } = program;
  const { index, module, norm, published, width, scale } = block;
  const { hiddenSize } = config;
  const mixture: Mixture = { experts: block.experts, perToken: block.perToken, normalized: block.normalized };

  const router = `${module}.${block.router}`;
  const logits = program.linear(hidden, {
    inputs: hiddenSize,
    outputs: { [router]: block.experts },
    norm,
    exact: true,
  });
  if (published) {
    const shape = [block.experts, hiddenSize];
    program.tensor(`${router}.weight`, shape, {
      adaptable: true,
      spellings: [[{ name: `${module}.${published.router}`, shape }]],
    });
  }
  const all = operators.route(graph, logits, mixture);
  program.keepRoutes(index, all.choices, block.perToken);

  // Every token's route is known by now, so the last layer's experts serve only those that need logits.
  const rows: [string, string, string] = [hidden, all.choices, all.weights];
  const [x, choices, weights] = index === config.layers - 1 ? program.narrow(...rows) : rows;
  const gateUp = stack(block, published?.gateUp, ['gate_proj', 'up_proj'], [width, hiddenSize]);
  const down = stack(block, published?.down, ['down_proj'], [hiddenSize, width]);
  return operators.experts(graph, x, {
    ...mixture,
    gateUp: program.tensor(`${module}.experts.gate_up_proj`, gateUp.shape, gateUp),
    down: program.tensor(`${module}.experts.down_proj`, down.shape, { ...down, mayBeZero: true }),
    routing: { choices, weights },
    norm,
    scale,
    residual: x,
    shared: block.sharedWidth ? sharedExpert(program, x, block, block.sharedWidth) : undefined,
    adapters: program.adapters,
  });
}

/** All experts' `parts` as one tensor, which is how transformers holds them. */
function stack(
  { module, experts }: ExpertsBlock,
  published: string | undefined,
  parts: string[],
  [outputs, inputs]: [number, number],
): DeclaredTensor {
  const shape = [experts, parts.length * outputs, inputs];
  const ofExpert = (expert: number) =>
    parts.map((part) => ({ name: `${module}.experts.${expert}.${part}.weight`, shape: [outputs, inputs] }));
  const pieces = published ? [{ name: `${module}.${published}`, shape }] : [...Array(experts).keys()].flatMap(ofExpert);
  return { shape, spellings: [pieces], adaptable: true };
}

function sharedExpert(program: Program, x: string, { module, norm }: ExpertsBlock, width: number) {
  const { hiddenSize } = program.config;
  const shared = `${module}.shared_expert`;
  const outputs = { [`${shared}.gate_proj`]: width, [`${shared}.up_proj`]: width };
  const inner = program.linear(x, { inputs: hiddenSize, outputs, gated: true, norm });
  return {
    output: program.linear(inner, { inputs: width, outputs: { [`${shared}.down_proj`]: hiddenSize } }),
    gate: program.linear(x, { inputs: hiddenSize, outputs: { [`${shared}_gate`]: 1 }, norm, exact: true }),
  };
}
