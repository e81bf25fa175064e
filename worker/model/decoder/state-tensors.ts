// The cache's memory, as the layers have declared it.
import type { Program } from '../../architectures/program.js';
import type { BlockCopy, Device } from '../../devices/device.js';
import { byteLength, type Tensor } from '../../ground/onnx/tensor.js';
import { spareBlocks } from './feeds.js';

/** The form of one block of each paged state. */
function blockForms({ states, operators }: Program): [name: string, form: Omit<Tensor, 'data'>][] {
  return [...states]
    .filter(([, { kind }]) => kind === 'paged')
    .map(([name, { type, shape }]) => [name, { type, shape: [operators.blockSize, ...shape] }]);
}

/** What one block takes in all layers, and the share of that which lies in the largest tensor. */
export function blockCost(program: Program): { bytes: number; largestShare: number } {
  const sizes = blockForms(program).map(([, form]) => byteLength(form));
  const bytes = sizes.reduce((sum, size) => sum + size, 0);
  return { bytes, largestShare: Math.max(...sizes) / bytes };
}

export class StateTensors {
  /** By the graph's inputs. */
  readonly tensors: Record<string, Tensor<bigint>> = {};
  /** The paged tensors, by the bytes of one of their blocks. */
  private readonly paged = new Map<number, bigint[]>();

  /** All is zero. If the device runs out of memory, nothing is kept. */
  constructor(
    private readonly device: Device,
    program: Program,
    readonly blocks: number,
  ) {
    try {
      for (const [name, form] of blockForms(program)) {
        const bytes = byteLength(form);
        const address = this.allocate(name, spareBlocks(blocks).sink + 1, form);
        this.paged.set(bytes, [...(this.paged.get(bytes) ?? []), address]);
      }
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
