// A model under construction. Asking for a tensor, a rotation or a state declares it, so what a checkpoint must hold and
// what the cache must keep both follow from the graph.
//
// One run of the graph reads some spans: adjacent tokens of one sequence each.
//
//   token_ids    int32 [tokens]         the spans' tokens, one span after the other
//   bounds       int32 [spans + 1]      where each span starts in token_ids, then their number
//   starts       int32 [spans]          the position of each span's first token in its sequence
//   block_table  int32 [spans, width]   the blocks of each span's sequence, in order
//   reach        int32 [3]              always on the host: at least the longest span's length, then an upper and a
//                                       lower bound on the longest sequence's. A GPU sizes its kernels by them.
//   wanted       int32 [rows]           which of token_ids get logits; may be empty
//   slots        int32 [tokens]         only with adapters: each token's slot, or 0 for the base model
//   states_from  int32 [spans]          only with fixed states: the row of them that each span reads
//   states_to    int32 [spans]          and the row that it writes, which no other span uses
//   and the weights, the adapters, the rotations, and the states, which are written in place
//   -> logits    float32 [rows, vocabulary]
//   -> routes.i  int32 [tokens, k]      only if layer i has experts: those that each token went to
import { isDeepStrictEqual } from 'node:util';
import { type AdapterLimits, type DeclaredTensor, ModelGraph } from '../devices/model-graph.js';
import type { LinearLayer, Norm, Operators, Paging, StateRows } from '../devices/operators.js';
import type { ElementType } from '../ground/onnx/tensor.js';
import { type ModelConfig, ropeOf } from './model-config.js';
import type { Rope } from './rope-config.js';

/** What a layer keeps from one step to the next. */
export interface State {
  /** A paged state has `shape` for each token, in blocks. A fixed one has it once for each sequence. */
  kind: 'paged' | 'fixed';
  type: ElementType;
  shape: number[];
}

/** The inputs that hold the cosine and sine of each position's angles, as [positions, rope.size / 2]. */
export interface Rotation {
  rope: Rope;
  tables: [cos: string, sin: string];
}

export interface Projection extends Omit<LinearLayer, 'modules' | 'adapters'> {
  inputs: number;
  /** Each module's width, in the order of their outputs. */
  outputs: Record<string, number>;
  bias?: boolean;
  /** True unless given. */
  adaptable?: boolean;
}

export class Program {
  readonly graph: ModelGraph;
  readonly tokenIds: string;
  readonly paging: Paging;
  readonly states = new Map<string, State>();
  readonly rotations: Rotation[] = [];
  /** For each layer with experts, the output that holds its choices. */
  readonly routes: { layer: number; output: string; perToken: number }[] = [];
  /** What `chooseAdapters` gave for the rows that are now computed, if the model takes adapters. */
  adapters?: string;
  private readonly slots?: string;
  private rowsOfStates?: StateRows;
  private narrowed = false;

  constructor(
    readonly config: ModelConfig,
    readonly operators: Operators,
    adapterLimits?: AdapterLimits,
  ) {
    const graph = new ModelGraph(adapterLimits);
    this.graph = graph;
    this.tokenIds = graph.input('token_ids', 'int32', ['tokens']);
    this.paging = {
      bounds: graph.input('bounds', 'int32', ['bounds']),
      starts: graph.input('starts', 'int32', ['spans']),
      blockTable: graph.input('block_table', 'int32', ['spans', 'width']),
      reach: graph.input('reach', 'int32', [3]),
    };
    this.slots = adapterLimits && graph.input('slots', 'int32', ['tokens']);
    this.adapters = this.slots && operators.chooseAdapters(graph, this.slots);
  }

  /** Declares a tensor of the checkpoint, and returns its name. */
  tensor(name: string, shape: number[], details?: Omit<DeclaredTensor, 'shape'>): string {
    this.graph.tensors.set(name, { shape, ...details });
    return name;
  }

  /** An RMS norm, for an operator to apply. With an `offset` of 1 its gain is 1 + w. */
  norm(module: string, { size = this.config.hiddenSize, offset = 0 } = {}): Norm {
    this.tensor(`${module}.weight`, [size], { offset });
    return { module, epsilon: this.config.normEpsilon };
  }

  linear(x: string, { inputs, outputs, bias, adaptable = true, ...layer }: Projection): string {
    for (const [module, width] of Object.entries(outputs)) {
      // Biases start as zeros, and so do the outputs of layers that are added to a trained model.
      this.tensor(`${module}.weight`, [width, inputs], { adaptable, mayBeZero: /\.(o|out|down)_proj$/.test(module) });
      if (bias) this.tensor(`${module}.bias`, [width], { mayBeZero: true });
    }
    const adapters = adaptable ? this.adapters : undefined;
    return this.operators.linear(this.graph, x, { ...layer, modules: Object.keys(outputs), adapters });
  }

  /** Layers that rotate alike share their tables. */
  rotation(rope = ropeOf(this.config)): Rotation['tables'] {
    const known = this.rotations.find((rotation) => isDeepStrictEqual(rotation.rope, rope));
    if (known) return known.tables;
    const table = (name: string) =>
      this.graph.input(`${name}.${this.rotations.length}`, this.operators.precision, ['positions', rope.size / 2]);
    const tables: Rotation['tables'] = [table('cos'), table('sin')];
    this.rotations.push({ rope, tables });
    return tables;
  }

  /** Returns the input that holds this state for all sequences. */
  state(name: string, state: State): string {
    this.states.set(name, state);
    const pool = state.kind === 'paged' ? ['blocks', this.operators.blockSize] : ['states'];
    return this.graph.input(name, state.type, [...pool, ...state.shape]);
  }

  stateRows(): StateRows {
    const rows = (name: string) => this.graph.input(name, 'int32', ['spans']);
    this.rowsOfStates ??= { statesFrom: rows('states_from'), statesTo: rows('states_to') };
    return this.rowsOfStates;
  }

  /** Declares a layer's choices of experts, for every token. They are kept with the blocks for those who ask. */
  keepRoutes(layer: number, choices: string, perToken: number): void {
    const output = `routes.${layer}`;
    this.graph.output(output, 'int32', choices);
    this.routes.push({ layer, output, perToken });
  }

  /**
   * Keeps only the rows that get logits, of these values and so of all that follow. It belongs after the last operator
   * that must see every token. A second call changes nothing.
   */
  narrow<Values extends string[]>(...values: Values): Values {
    if (this.narrowed) return values;
    this.narrowed = true;
    const wanted = this.graph.input('wanted', 'int32', ['rows']);
    const keep = (value: string) => this.graph.op('Gather', [value, wanted]);
    this.adapters = this.slots && this.operators.chooseAdapters(this.graph, keep(this.slots));
    return values.map(keep) as Values;
  }
}
