// What a pair of matrices beside a layer cannot do is merged into a float32 copy of the tensors that it concerns.
import { embeddingName, headName } from '../../architectures/blocks/vocabulary.js';
import { type ModelWeight, valuesOf } from '../../ground/checkpoint/weight.js';
import { widen } from '../../ground/onnx/floats.js';
import { byteLength } from '../../ground/onnx/tensor.js';
import { Refusal } from '../../ground/refusal.js';
import type { SavedAdapter } from './adapter.js';
import type { LowRank } from './adapter-targets.js';
import { type Weights, weightNamed } from './base.js';

/** The tensors that differ from the base's. `changes` are those of the adapter's pairs that are to be merged. */
export function mergeAdapter(base: Weights, adapter: SavedAdapter, changes: Map<string, LowRank>): Weights {
  const merged = new Map(adapter.overwritten);
  const current = (name: string) => merged.get(name) ?? weightNamed(base, name);
  const rows = new Map(adapter.rows);
  const tie = (weight: ModelWeight | undefined) => weight && merged.set(embeddingName, weight).set(headName, weight);
  const tied = base.get(headName) === base.get(embeddingName);
  if (tied) tie(merged.get(headName) ?? merged.get(embeddingName));
  for (const [name, copy] of adapter.copies) merged.set(name, copy);
  if (tied && adapter.config.ensure_weight_tying) tie(adapter.copies.get(embeddingName));
  const tokens = rows.get(embeddingName);
  if (tied && tokens && !rows.has(headName)) {
    if (adapter.copies.has(headName) || changes.has('lm_head')) {
      throw new Refusal('trainable_token_indices is not supported with a tied lm_head that the adapter also changes.');
    }
    rows.set(headName, tokens);
  }

  for (const [name, values] of rows) {
    const replace = (row: Float32Array, index: number) => row.set(values.get(index) ?? []);
    merged.set(name, edited(current(name), replace));
  }
  for (const [module, change] of changes) {
    const name = base.has(module) ? module : `${module}.weight`;
    let weight = current(name);
    if (change.projected) weight = edited(weight, adding(projection(weight, change), weight));
    weight = edited(weight, adding(change, weight));
    const { magnitudes } = change;
    if (magnitudes) weight = edited(weight, (name === embeddingName ? byColumns : byRows)(magnitudes, weight));
    merged.set(name, weight);
  }
  for (const [module, { bias }] of adapter.changes) {
    if (!bias) continue;
    const add = (row: Float32Array) => row.set(row.map((value, at) => value + (bias[at] as number)));
    merged.set(`${module}.bias`, edited(current(`${module}.bias`), add));
  }
  return merged;
}

type Edit = (row: Float32Array, index: number) => void;

/** A row runs along the last axis. */
function edited(weight: ModelWeight, edit: Edit): ModelWeight {
  const width = weight.shape.at(-1) as number;
  const read = (bytes: Uint8Array, start: number) => {
    const first = Math.floor(start / 4 / width);
    const count = Math.ceil((start + bytes.length) / 4 / width) - first;
    const values = rowsOf(weight, first, count);
    for (let row = 0; row < count; row++) edit(values.subarray(row * width, (row + 1) * width), first + row);
    bytes.set(new Uint8Array(values.buffer, start - 4 * first * width, bytes.length));
  };
  return { type: 'float32', shape: weight.shape, read };
}

function rowsOf({ type, shape, read }: ModelWeight, first: number, count: number): Float32Array {
  const rowBytes = byteLength({ type, shape: shape.slice(-1) });
  const bytes = new Uint8Array(count * rowBytes);
  read(bytes, first * rowBytes);
  return widen(type, bytes);
}

function adding({ rank, a, b }: LowRank, { shape }: ModelWeight): Edit {
  const [inputs = 0, outputs = 0] = shape.toReversed();
  const sums = new Float64Array(inputs);
  return (row, index) => {
    sums.set(row);
    for (let inner = 0; inner < rank; inner++) {
      const factor = b[index * rank + inner] as number;
      const from = (Math.floor(index / outputs) * rank + inner) * inputs;
      for (let at = 0; at < inputs; at++) sums[at] = (sums[at] as number) + factor * (a[from + at] as number);
    }
    row.set(sums);
  };
}

function dot(one: Float32Array | Float64Array, other: Float32Array | Float64Array): number {
  let sum = 0;
  for (let at = 0; at < one.length; at++) sum += (one[at] as number) * (other[at] as number);
  return sum;
}

/** DoRA gives each output's weights the length that it has learned. */
function byRows(magnitudes: Float32Array): Edit {
  return (row, index) => {
    const gain = (magnitudes[index] as number) / Math.sqrt(dot(row, row));
    if (Number.isFinite(gain)) for (let at = 0; at < row.length; at++) row[at] = (row[at] as number) * gain;
  };
}

/** An embedding's outputs are its columns. */
function byColumns(magnitudes: Float32Array, weight: ModelWeight): Edit {
  const squares = new Float64Array(magnitudes.length);
  for (let index = 0; index < (weight.shape[0] as number); index++) {
    for (const [at, value] of rowsOf(weight, index, 1).entries()) squares[at] = (squares[at] as number) + value ** 2;
  }
  const gains = squares.map((square, at) => (magnitudes[at] as number) / Math.sqrt(square));
  return (row) => row.set(row.map((value, at) => value * (gains[at] as number)));
}

/** OLoRA takes from a matrix a multiple of its projection onto its first columns. */
function projection(weight: ModelWeight, { rank, projected = 0 }: LowRank): LowRank {
  const [outputs = 0, inputs = 0] = weight.shape;
  const values = valuesOf(weight);
  const column = (at: number) => new Float64Array(outputs).map((_, row) => values[row * inputs + at] as number);
  const basis: Float64Array[] = [];
  for (let at = 0; at < rank; at++) {
    let rest = column(at);
    for (const unit of basis) {
      const share = dot(rest, unit);
      rest = rest.map((value, row) => value - share * (unit[row] as number));
    }
    const length = Math.sqrt(dot(rest, rest));
    if (!(length > 0)) throw new Refusal("init_lora_weights: OLoRA is undefined for a matrix of the base's.");
    basis.push(rest.map((value) => value / length));
  }
  const a = new Float32Array(rank * inputs);
  for (let at = 0; at < inputs; at++) {
    const own = column(at);
    for (const [inner, unit] of basis.entries()) a[inner * inputs + at] = dot(own, unit);
  }
  const b = new Float32Array(outputs * rank).map(
    (_, at) => -projected * (basis[at % rank]?.[Math.floor(at / rank)] as number),
  );
  return { rank, a, b };
}
