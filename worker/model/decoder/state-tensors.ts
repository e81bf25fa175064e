// The cache's memory, as the layers have declared it.
import type { Program, State } from '../../architectures/program.js';
import type { BlockCopy, Device } from '../../devices/device.js';
import { byteLength, type Tensor } from '../../ground/onnx/tensor.js';
import { spareBlocks } from './feeds.js';

/** How many blocks a cache has, and for a hybrid how many rows of fixed states: one unless given. */
export interface CacheSize {
  blocks: number;
  states?: number;
}

/** The form of one block of each paged state, or of one row of each fixed one. */
function formsOf({ states, operators }: Program, kind: State['kind']): [name: string, form: Omit<Tensor, 'data'>][] {
  const tokens = kind === 'paged' ? [operators.blockSize] : [];
  return [...states]
    .filter(([, state]) => state.kind === kind)
    .map(([name, { type, shape }]) => [name, { type, shape: [...tokens, ...shape] }]);
}

function costOf(program: Program, kind: State['kind']): { bytes: number; largestShare: number } {
  const sizes = formsOf(program, kind).map(([, form]) => byteLength(form));
  const bytes = sizes.reduce((sum, size) => sum + size, 0);
  return { bytes, largestShare: bytes && Math.max(...sizes) / bytes };
}

/** What one block takes in all layers, and the share of that which lies in the largest tensor. */
export const blockCost = (program: Program) => costOf(program, 'paged');

/** The same for one sequence's fixed states. Only a hybrid has any. */
export const stateCost = (program: Program) => costOf(program, 'fixed');

export class StateTensors {
  readonly blocks: number;
  /** Zero unless the model has fixed states. */
  readonly states: number;
  /** By the graph's inputs. */
  readonly tensors: Record<string, Tensor<bigint>> = {};
  /** The paged tensors, by the bytes of one of their blocks. */
  private readonly paged = new Map<number, bigint[]>();

  /** All is zero. If the device runs out of memory, nothing is kept. */
  constructor(
    private readonly device: Device,
    program: Program,
    { blocks, states = 1 }: CacheSize,
  ) {
    const fixed = formsOf(program, 'fixed');
    this.blocks = blocks;
    this.states = fixed.length > 0 ? states : 0;
    try {
      for (const [name, form] of formsOf(program, 'paged')) {
        const bytes = byteLength(form);
        const address = this.allocate(name, spareBlocks(blocks).sink + 1, form);
        this.paged.set(bytes, [...(this.paged.get(bytes) ?? []), address]);
      }
      for (const [name, form] of fixed) this.allocate(name, spareBlocks(states).sink + 1, form);
    } catch (error) {
      this.free();
      throw error;
    }
  }

  copyBlocks(copies: BlockCopy[]): void {
    for (const [bytes, buffers] of this.paged) this.device.copyWithin(buffers, copies, bytes);
  }

  free(): void {
    for (const { data } of Object.values(this.tensors)) this.device.free(data);
  }

  private allocate(name: string, count: number, form: Omit<Tensor, 'data'>): bigint {
    const data = this.device.allocate(count * byteLength(form));
    this.tensors[name] = { type: form.type, shape: [count, ...form.shape], data };
    return data;
  }
}
