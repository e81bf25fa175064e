// The sampler's stages as float32 graphs over `logits` [rows, vocabulary], which never leave the device. They are
// separate so that a step pays only for the stages that its rows use. Per-row settings are [rows, 1].
import { customDomain, Graph } from '../../ground/onnx/graph.js';
import { hostTensor, int64s } from '../../ground/onnx/tensor.js';
import { gumbel } from './noise.js';

/** The lowest finite float32. CUDA's TopK pads with it, under no token's ID, and sorts it above masked tokens. */
export const topKPadding = -(2 ** 128 - 2 ** 104);

/** A running sum is taken in runs of this length. */
export const sumRun = 64;

class StageGraph extends Graph {
  readonly logits = this.input('logits', 'float32');
  /** The vocabulary is cut into `groups` ranges of `width` token IDs, with about √V of each. */
  readonly width: number;
  readonly groups: number;

  /** With `own`, the device has operators of its own for the passes over whole rows. */
  constructor(
    private readonly vocabSize: number,
    private readonly own = false,
  ) {
    super();
    this.width = 2 ** Math.ceil(Math.log2(vocabSize) / 2);
    this.groups = Math.ceil(vocabSize / this.width);
  }

  /** Fills the last group with tokens that are never drawn. */
  padded(logits: string): string {
    const padding = this.groups * this.width - this.vocabSize;
    return padding ? this.op('Pad', [logits, this.integers(0, 0, 0, padding), this.scalar(-Infinity)]) : logits;
  }

  perGroup(kind: 'Sum' | 'Max', padded: string): string {
    return this.reduce(kind, this.reshape(padded, -1, this.groups, this.width), 0);
  }

  /**
   * A float32 sum depends on its row's alignment, and so on its place in the batch. Groups are all aligned alike, and
   * whatever else is summed goes through here.
   */
  exactSum(x: string): string {
    return this.cast(this.reduce('Sum', this.cast(x, 'float64')), 'float32');
  }

  /**
   * For each of a row's values, the sum of those before it. CUDA's CumSum takes time in the square of its length, so
   * there is one within each run, and one over the runs.
   */
  sumsBefore(x: string): string {
    const before = (values: string, axis: number) =>
      this.op('CumSum', [values, this.constant(int64s([axis], []))], { exclusive: 1 });
    const runs = this.reshape(x, 0, -1, sumRun);
    return this.reshape(this.op('Add', [before(runs, 2), before(this.reduce('Sum', runs), 1)]), 0, -1);
  }

  float(name: string): string {
    return this.input(name, 'float32');
  }

  /** The rows of the logits that the input `rows` lists. */
  chosenRows(): string {
    return this.op('Gather', [this.logits, this.input('rows', 'int32')]);
  }

  reduce(kind: 'Sum' | 'Max', x: string, keepdims = 1): string {
    return this.op(`Reduce${kind}`, [x, this.integers(-1)], { keepdims });
  }

  pick(x: string, columns: string): string {
    return this.op('GatherElements', [x, columns], { axis: 1 });
  }

  /** 1 where the comparison holds and 0 elsewhere. Multiplying by this is much faster than `Where` on the CPU. */
  indicator(comparison: string, a: string, b: string): string {
    return this.cast(this.op(comparison, [a, b]), 'float32');
  }

  /** Logits after temperature, with the best at 0, so that nothing overflows. */
  tempered(x: string, peak: string, coldness: string): string {
    return this.op('Mul', [this.op('Sub', [x, peak]), coldness]);
  }

  /** Each group's best logit, the row's, and each group's mass after temperature, down to `threshold`. */
  weigh(padded: string, coldness: string, threshold = ''): { groupPeaks: string; peak: string; groupMass: string } {
    const groupPeaks = this.own ? this.name() : this.perGroup('Max', padded);
    if (this.own) {
      const groupMass = this.name();
      const sizes = this.constant(hostTensor(Int32Array.of(this.groups, this.width)));
      this.node(`${customDomain}.Masses`, [padded, coldness, sizes, threshold], [groupPeaks, groupMass]);
      return { groupPeaks, peak: this.reduce('Max', groupPeaks), groupMass };
    }
    const peak = this.reduce('Max', groupPeaks);
    let mass = this.op('Exp', [this.tempered(padded, peak, coldness)]);
    if (threshold) mass = this.op('Mul', [mass, this.indicator('GreaterOrEqual', padded, threshold)]);
    return { groupPeaks, peak, groupMass: this.perGroup('Sum', mass) };
  }

  /** The `k` best values of each row, or of the `rows` listed, and a function that gives their IDs as int64. */
  top(x: string, rows = ''): [values: string, ids: () => string] {
    const [values, ids] = [this.name(), this.name()];
    const k = this.input('k', 'int64');
    const width = () => this.constant(hostTensor(Int32Array.of(this.vocabSize)));
    if (this.own) this.node(`${customDomain}.Best`, [x, k, width(), rows], [values, ids, this.name()]);
    else this.node('TopK', [rows ? this.op('Gather', [x, rows]) : x, k], [values, ids]);
    return [values, () => (this.own ? this.cast(ids, 'int64') : ids)];
  }
}

/** Rules out the tokens whose bit is clear in `mask` [rows, bytes]. */
export function maskGraph(vocabSize: number): Graph {
  const graph = new StageGraph(vocabSize);
  const bits = Float32Array.from({ length: 256 * 8 }, (_, at) => ((at >> 3) & (1 << (at & 7)) ? 0 : -Infinity));
  const bytes = graph.cast(graph.input('mask', 'uint8'), 'int32');
  let penalty = graph.reshape(graph.op('Gather', [graph.constant(hostTensor(bits, [256, 8])), bytes]), 0, -1);
  if (vocabSize % 8) penalty = graph.op('Slice', [penalty, ...[0, vocabSize, 1].map((at) => graph.integers(at))]);
  graph.output('result', 'float32', graph.op('Add', [graph.logits, penalty]));
  return graph;
}

/** At each of the distinct flat positions `at`: adds `bias`, applies `repetition`, then subtracts `penalty`. */
export function editGraph(vocabSize: number): Graph {
  const graph = new StageGraph(vocabSize);
  const flat = graph.reshape(graph.logits, -1);
  const at = graph.input('at', 'int32');
  const repetition = graph.float('repetition');
  const biased = graph.op('Add', [graph.op('Gather', [flat, at]), graph.float('bias')]);
  const discouraged = graph.op('Where', [
    graph.op('Greater', [biased, graph.scalar(0)]),
    graph.op('Div', [biased, repetition]),
    graph.op('Mul', [biased, repetition]),
  ]);
  const edited = graph.op('ScatterElements', [flat, at, graph.op('Sub', [discouraged, graph.float('penalty')])]);
  graph.output('result', 'float32', graph.reshape(edited, -1, vocabSize));
  return graph;
}

/**
 * Reduces the filters to the least logit that a row keeps, from its `k` best. `floor` is that of min-p and top-k.
 * Top-p then keeps the `kept` best, down to `edge`. Unless the filters leave `onlyBest`, the mass of the whole row
 * counts, and if all `k` are kept the true edge may lie further down. `padding` fills `k` up to whole runs. If `listing`,
 * it also gives the `k` best as `topGraph` does.
 */
export function cutoffGraph(vocabSize: number, { own = false, onlyBest = false, listing = false }): Graph {
  const graph = new StageGraph(vocabSize, own);
  const logits = graph.chosenRows();
  const coldness = graph.float('coldness');
  const [values, ids] = graph.top(logits);
  const best = graph.op('Pad', [values, graph.input('padding', 'int64'), graph.scalar(-Infinity)]);
  const peak = graph.op('Gather', [best, graph.integers(0)], { axis: 1 });
  const minP = graph.op('Add', [peak, graph.float('min_p_gap')]);
  const topK = graph.op('Add', [graph.pick(best, graph.input('top_k_at', 'int64')), graph.float('top_k_gap')]);
  const floor = graph.op('Max', [minP, topK]);
  const massOf = (x: string, type: 'float32' | 'float64') => {
    const allowed = graph.cast(graph.op('GreaterOrEqual', [x, floor]), type);
    return graph.op('Mul', [graph.op('Exp', [graph.cast(graph.tempered(x, peak, coldness), type)]), allowed]);
  };

  // In float32 a running sum near 1 would drop the small terms of a long tail.
  const bestMass = massOf(best, 'float64');
  const before = graph.sumsBefore(bestMass);
  const total = graph.exactSum(onlyBest ? bestMass : graph.perGroup('Sum', massOf(graph.padded(logits), 'float32')));
  const wanted = graph.op('Mul', [total, graph.float('top_p')]);
  const inside = graph.reduce('Sum', graph.indicator('Less', graph.cast(before, 'float32'), wanted));
  const kept = graph.op('Max', [inside, graph.scalar(1)]);
  if (listing) graph.output('values', 'float32', values);
  if (listing) graph.output('ids', 'int64', ids());
  graph.output('floor', 'float32', floor);
  graph.output('kept', 'float32', kept);
  graph.output('edge', 'float32', graph.pick(best, graph.cast(graph.op('Sub', [kept, graph.scalar(1)]), 'int64')));
  return graph;
}

/**
 * Gumbel-max in two levels: a group by its total mass, then a token in it. A row whose `random` is 0 takes the best
 * token. One whose `free` is 0 takes its `forced` token, which is 0 for the others. A token's logprob is
 * `(logit - peak) * coldness - log(total)`. `checksum` is finite if all the model's `raw` logits are.
 */
export function drawGraph(vocabSize: number, { own = false, filtered = false }): Graph {
  const graph = new StageGraph(vocabSize, own);
  const { groups, width } = graph;
  const coldness = graph.float('coldness');
  const threshold = graph.float('threshold');
  const never = graph.scalar(-Infinity);
  const logits = graph.padded(graph.logits);
  const argMax = (x: string) => graph.op('ArgMax', [x], { axis: 1 });
  const entropy = graph.input('entropy', 'int32');
  const random = graph.float('random');

  const { groupPeaks, peak, groupMass } = graph.weigh(logits, coldness, filtered ? threshold : '');
  const noisy = graph.op('Add', [graph.op('Log', [groupMass]), gumbel(graph, entropy, groups, 0)]);
  const group = argMax(graph.op('Where', [graph.op('Greater', [random, graph.scalar(0)]), noisy, groupPeaks]));

  const first = graph.op('Mul', [group, graph.integers(width)]);
  const members = graph.pick(logits, graph.op('Add', [first, graph.integers(...Array(width).keys())]));
  const noise = graph.op('Mul', [gumbel(graph, entropy, width, 1), random]);
  const scores = graph.op('Add', [graph.tempered(members, peak, coldness), noise]);
  const member = argMax(graph.op('Where', [graph.op('Less', [members, threshold]), never, scores]));

  const drawn = graph.op('Add', [first, member]);
  const token = graph.op('Add', [
    graph.op('Mul', [drawn, graph.input('free', 'int64')]),
    graph.input('forced', 'int64'),
  ]);

  graph.output('token', 'int64', token);
  graph.output('logit', 'float32', graph.pick(logits, token));
  graph.output('peak', 'float32', peak);
  graph.output('total', 'float32', graph.exactSum(groupMass));
  graph.output('checksum', 'float32', graph.reduce('Sum', graph.float('raw')));
  return graph;
}

/** Each given `token`'s logit and how many are `better`, with `peak`, `total` and `checksum` as for a draw. */
export function scoreGraph(vocabSize: number, own: boolean): Graph {
  const graph = new StageGraph(vocabSize, own);
  const logits = graph.chosenRows();
  const logit = graph.pick(logits, graph.input('token', 'int64'));
  const { peak, groupMass } = graph.weigh(graph.padded(logits), graph.float('coldness'));
  graph.output('logit', 'float32', logit);
  graph.output('better', 'float32', graph.reduce('Sum', graph.indicator('Greater', logits, logit)));
  graph.output('peak', 'float32', peak);
  graph.output('total', 'float32', graph.exactSum(groupMass));
  graph.output('checksum', 'float32', graph.reduce('Sum', logits));
  return graph;
}

/** The `k` best logits of each row, best first, and their token IDs. */
export function topGraph(vocabSize: number, own: boolean): Graph {
  const graph = new StageGraph(vocabSize, own);
  const [values, ids] = graph.top(graph.logits, graph.input('rows', 'int32'));
  graph.output('values', 'float32', values);
  graph.output('ids', 'int64', ids());
  return graph;
}

/** The logits at the flat positions `at`. */
export function givenGraph(vocabSize: number): Graph {
  const graph = new StageGraph(vocabSize);
  graph.output('values', 'float32', graph.op('Gather', [graph.reshape(graph.logits, -1), graph.input('at', 'int32')]));
  return graph;
}
