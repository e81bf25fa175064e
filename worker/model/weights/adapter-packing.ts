// Puts an adapter into the form that the graph's adapter inputs take.
import { type AdapterLimits, adapterTensors, type Parameter } from '../../devices/model-graph.js';
import type { ModelWeight } from '../../ground/checkpoint/weight.js';
import { widen } from '../../ground/onnx/floats.js';
import type { HostMemory } from '../../ground/onnx/host-memory.js';
import type { LowRank } from './adapter-targets.js';
import { packWeights, type WeightLayout, type WeightSet } from './packing.js';

export function packAdapter(layout: WeightLayout, changes: Map<string, LowRank>, spare?: HostMemory): WeightSet {
  const limits = layout.adapterLimits as AdapterLimits;
  const parameters = new Map<string, Parameter>();
  const weights = new Map<string, ModelWeight>();
  for (const [name, { tensors: modules, form }] of layout.adapted) {
    const parts = modules.map((module) => {
      const shape = layout.shapes.get(`${module}.weight`) ?? (layout.shapes.get(module) as number[]);
      const [inputs = 0, outputs = 0, members] = shape.toReversed();
      return { members, outputs, inputs, ...(changes.get(module) ?? none) };
    });
    if (typeof form === 'object' && parts.every(({ rank }) => rank === 0)) continue;
    const forms: Parameter['form'][] =
      typeof form === 'object'
        ? [
            { ...form, gated: false },
            { ...form, quantized: false },
          ]
        : [form, form];
    const matrices = typeof form === 'object' ? sideBySide(parts) : padded(parts[0] as Part, limits.rank);
    for (const [side, tensor] of adapterTensors(name).entries()) {
      const stack = (matrices[side] as ModelWeight[]).map((weight, at) => [`${tensor}.${at}`, weight] as const);
      parameters.set(tensor, { tensors: stack.map(([part]) => part), form: forms[side] as Parameter['form'] });
      for (const [part, weight] of stack) weights.set(part, weight);
    }
  }
  return packWeights({ ...layout, parameters }, weights, spare);
}

type Part = LowRank & { members?: number; outputs: number; inputs: number };

const none: LowRank = { rank: 0, a: new Float32Array(), b: new Float32Array() };

/** For the CPU, where modules share a matrix: all their A's, and their B's along a diagonal. */
function sideBySide(parts: Part[]): ModelWeight[][] {
  const [{ members, a, b, rank, outputs }] = parts as [Part];
  // A stack shares its matrix with no other.
  if (members) return [[matrix(a, members, rank)], [matrix(b, members, outputs)]];
  const ranks = parts.reduce((total, { rank }) => total + rank, 0);
  let column = 0;
  const diagonal = parts.map(({ rank, b, outputs }): ModelWeight => {
    const first = column;
    column += rank;
    const read = (bytes: Uint8Array, start: number) => {
      const rows = widen('float32', bytes).fill(0);
      let from = (start / 4 / ranks) * rank;
      for (let row = first; row < rows.length; row += ranks) {
        for (let at = 0; at < rank; at++) rows[row + at] = b[from++] as number;
      }
    };
    return { type: 'float32', shape: [outputs, ranks], read };
  });
  return [parts.flatMap(({ a, rank }) => (rank > 0 ? matrix(a, rank) : [])), diagonal];
}

/** For a GPU: A and the transpose of B, each with `rows` rows, so that a slot is one range of its input. */
function padded({ rank, a, b, outputs, inputs }: Part, rows: number): ModelWeight[][] {
  const wideA = new Float32Array(rows * inputs);
  const wideB = new Float32Array(rows * outputs);
  wideA.set(a);
  for (let at = 0; at < b.length; at++) wideB[(at % rank) * outputs + Math.floor(at / rank)] = b[at] as number;
  return [[matrix(wideA, rows)], [matrix(wideB, rows)]];
}

/** The last length follows from the others. */
function matrix(values: Float32Array, ...shape: number[]): ModelWeight {
  const read = (bytes: Uint8Array, start: number) => bytes.set(new Uint8Array(values.buffer, start, bytes.length));
  return { type: 'float32', shape: [...shape, shape.reduce((rest, length) => rest / length, values.length)], read };
}
