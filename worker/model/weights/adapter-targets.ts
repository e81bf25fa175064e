// Which of the model's tensors an adapter's pair of matrices changes, and how the pairs of a stack of experts become one.
import { embeddingName, headName } from '../../architectures/blocks/vocabulary.js';
import type { DeclaredTensor } from '../../devices/model-graph.js';

/**
 * A linear module's output gains `b` [outputs, rank] times `a` [rank, inputs] times its input. `b` is scaled. A stack
 * has such a pair for each member, so `a` is [members, rank, inputs] and `b` is [members, outputs, rank].
 */
export interface LowRank {
  rank: number;
  a: Float32Array;
  b: Float32Array;
  /** Is added to the output too. It is scaled. */
  bias?: Float32Array;
  /** DoRA's length for each output's weights, or NaN where it has none. */
  magnitudes?: Float32Array;
  /** OLoRA's scale. */
  projected?: number;
}

export interface Target {
  /** The module, or the stack, as the model's program names it. */
  name: string;
  /** [outputs, inputs], with the number of members before them if the pair changes a whole stack. */
  shape: number[];
  /** Where its rows start among all those of the stack, if the pair changes only a part of one. */
  firstRow?: number;
}

const moduleOf = (tensor: string) => tensor.replace(/\.weight$/, '');

/** By each module that PEFT may name. A stack is a parameter of its module, which may have several. */
export function adapterTargets(declared: ReadonlyMap<string, DeclaredTensor>): Map<string, Target[]> {
  const targets = new Map<string, Target[]>();
  const add = (module: string, target: Target) => targets.set(module, [...(targets.get(module) ?? []), target]);
  for (const [tensor, { shape, spellings = [], adaptable }] of declared) {
    if (!adaptable && tensor !== embeddingName && tensor !== headName) continue;
    const name = moduleOf(tensor);
    const stacked = shape.length === 3;
    add(stacked ? name.slice(0, name.lastIndexOf('.')) : name, { name, shape });
    for (const pieces of spellings) {
      let firstRow = 0;
      for (const piece of pieces) {
        if (piece.shape.length === 3) continue;
        add(moduleOf(piece.name), { name, shape: piece.shape, firstRow: stacked ? firstRow : undefined });
        firstRow += piece.shape[0] as number;
      }
    }
  }
  return targets;
}

export function transposed(values: Float32Array, columns: number): Float32Array {
  const rows = values.length / columns;
  return values.map((_, at) => values[(at % rows) * columns + Math.floor(at / rows)] as number);
}

/** The whole matrix, from the rows of its square or oblong blocks along the diagonal. */
export function blockDiagonal(values: Float32Array, rows: number, blocks: number): Float32Array {
  const width = values.length / rows;
  const whole = new Float32Array(values.length * blocks);
  for (let row = 0; row < rows; row++) {
    const block = Math.floor((row * blocks) / rows);
    whole.set(values.subarray(row * width, (row + 1) * width), (row * blocks + block) * width);
  }
  return whole;
}

/** Within a member, its parts' ranks lie side by side. A member without a part gets zeros. */
export function joinParts(
  [members = 0, outputs = 0, inputs = 0]: number[],
  parts: (LowRank & { firstRow: number })[],
): LowRank {
  const taken: number[] = Array(members).fill(0);
  const placed = parts
    .toSorted((one, other) => one.firstRow - other.firstRow)
    .map((part) => {
      const member = Math.floor(part.firstRow / outputs);
      const column = taken[member] as number;
      taken[member] = column + part.rank;
      return { part, member, column };
    });
  const rank = Math.max(...taken);
  const a = new Float32Array(members * rank * inputs);
  const b = new Float32Array(members * outputs * rank);
  const magnitudes = parts[0]?.magnitudes && new Float32Array(members * outputs).fill(Number.NaN);
  for (const { part, member, column } of placed) {
    magnitudes?.set(part.magnitudes ?? [], part.firstRow);
    a.set(part.a, (member * rank + column) * inputs);
    for (let at = 0; at < part.b.length; at++) {
      b[(part.firstRow + Math.floor(at / part.rank)) * rank + column + (at % part.rank)] = part.b[at] as number;
    }
  }
  return { rank, a, b, magnitudes };
}
