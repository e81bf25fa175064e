// Streams a checkpoint into host memory, a few rows at a time, in the form that the graph's inputs take.
import { isDeepStrictEqual } from 'node:util';
import type { Program } from '../../architectures/program.js';
import type { AdapterLimits, Parameter } from '../../devices/model-graph.js';
import { type Target, targetsFor } from '../../devices/packed-forms.js';
import type { ModelWeight } from '../../ground/checkpoint/weight.js';
import { allocateHost, copyBytes, freeHost, type HostMemory, zeroed } from '../../ground/onnx/host-memory.js';
import { byteLength, type Tensor } from '../../ground/onnx/tensor.js';
import { type Weights, weightNamed } from './base.js';

/** All that packing must know of a model. It can be sent to another thread. */
export interface WeightLayout {
  parameters: ReadonlyMap<string, Parameter>;
  /** As in `ModelGraph`. */
  adapted: ReadonlyMap<string, Parameter>;
  adapterLimits?: AdapterLimits;
  /** Of the checkpoint's tensors. */
  shapes: ReadonlyMap<string, number[]>;
  /** As in `Operators`. */
  library?: string;
}

export function layoutOf({ graph, operators }: Program): WeightLayout {
  const { parameters, adapted, adapterLimits } = graph;
  const shapes = new Map([...graph.tensors].map(([name, { shape }]) => [name, shape]));
  return { parameters, adapted, adapterLimits, shapes, library: operators.library };
}

/** A base model or an adapter, ready for its device: a tensor for each parameter, all within `memory`, which whoever holds this must free. */
export interface WeightSet {
  memory: HostMemory;
  tensors: Record<string, Tensor<bigint>>;
}

/** Small enough to stay in the processor's cache from the read to the write. */
const pieceBytes = 2 ** 18;
const alignment = 256;

interface Plan {
  name: string;
  parts: ModelWeight[];
  form: Parameter['form'];
  target: Target;
}

/** Zeroed host memory with a place for each of these tensors. It is `spare`, if that has the right size. */
export function layOut(forms: Record<string, Omit<Tensor, 'data'>>, spare?: HostMemory): WeightSet {
  const room = (form: Omit<Tensor, 'data'>) => Math.ceil(byteLength(form) / alignment) * alignment;
  const bytes = Object.values(forms).reduce((sum, form) => sum + room(form), 0);
  const memory = spare?.bytes === bytes ? zeroed(spare) : allocateHost(bytes);
  const packed: WeightSet = { memory, tensors: {} };
  let data = memory.address;
  for (const [name, { type, shape }] of Object.entries(forms)) {
    packed.tensors[name] = { type, shape, data };
    data += BigInt(room({ type, shape }));
  }
  return packed;
}

export function packWeights({ parameters, library }: WeightLayout, weights: Weights, spare?: HostMemory): WeightSet {
  const targetOf = targetsFor(library);
  const plans = [...parameters].map(([name, parameter]): Plan => {
    const { tensors, form } = parameter;
    const parts = tensors.map((tensor) => weightNamed(weights, tensor));
    return { name, parts, form, target: targetOf(parts, parameter) };
  });
  // A tied head shares the embedding's memory, unless it takes another form.
  const originals = plans.map((plan) => plans.find((other) => hasSameBytes(plan, other)) as Plan);
  const packed = layOut(Object.fromEntries(originals.map(({ name, target }) => [name, target])), spare);
  try {
    for (const { name, parts, target } of new Set(originals)) fill(target, packed.tensors[name]?.data as bigint, parts);
    for (const [at, { name }] of plans.entries()) {
      packed.tensors[name] = packed.tensors[originals[at]?.name as string] as Tensor<bigint>;
    }
    return packed;
  } catch (error) {
    if (packed.memory !== spare) freeHost(packed.memory);
    throw error;
  }
}

function hasSameBytes(a: Plan, b: Plan): boolean {
  const sameParts = a.parts.length === b.parts.length && a.parts.every((part, at) => part === b.parts[at]);
  return sameParts && isDeepStrictEqual(a.form, b.form);
}

/** Every piece passes through this. An adapter has hundreds of small tensors, and new memory for each is slow. */
let buffer = new Uint8Array(2 * pieceBytes);

function fill({ header, write }: Target, address: bigint, parts: ModelWeight[]): void {
  if (header) copyBytes(address, header, header.byteLength);
  let written = 0;
  for (const { type, shape, read } of parts) {
    const [rows = 0, ...row] = shape;
    const rowBytes = byteLength({ type, shape: row });
    const step = Math.min(Math.ceil(pieceBytes / rowBytes), rows);
    if (buffer.length < step * rowBytes) buffer = new Uint8Array(step * rowBytes);
    for (let first = 0; first < rows; first += step) {
      const count = Math.min(step, rows - first);
      const piece = buffer.subarray(0, count * rowBytes);
      read(piece, first * rowBytes);
      write(address, written + first, count, type, piece);
    }
    written += rows;
  }
}
