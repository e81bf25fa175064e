import { freemem, totalmem } from 'node:os';
import { loadLibrary } from '../../ground/onnx/c-api.js';
import { allocateHost, copyBytes, freeHost, type HostMemory } from '../../ground/onnx/host-memory.js';
import type { FloatType } from '../../ground/onnx/tensor.js';
import type { BlockCopy, CacheNeeds, Device, OperatorChoice, OperatorOptions, Quantizer } from '../device.js';
import type { Operators } from '../operators.js';
import { chooseOperators } from './choose-operators.js';
import { samplerOperatorsIn } from './sampler-operators.js';

/** The most that one tensor of a default cache takes, so that the TypeScript operators can read it. */
const mostTensorBytes = 2 ** 31;

export class Cpu implements Device {
  readonly name = 'cpu';
  readonly isReference = true;
  private readonly allocations = new Map<bigint, HostMemory>();

  operators(_stored: FloatType, options: OperatorOptions): OperatorChoice {
    return chooseOperators(options);
  }

  samplerOperators({ library }: Operators) {
    return library === undefined ? undefined : samplerOperatorsIn(library);
  }

  quantizer({ library: file }: Operators): Quantizer | undefined {
    if (file === undefined) return undefined;
    const library = loadLibrary(file);
    const bytes = library.func('size_t quantized_bytes(void *)');
    const write = library.func('void quantize_matrix(void *, void *)');
    return { bytes: (matrix) => Number(bytes(matrix)), write };
  }

  cacheBudget({ workers, samplerBytes, weightBytes, modestBytes, largestShare }: CacheNeeds): number {
    // An update stages a second set of weights.
    const left = (0.9 * this.freeBytes()) / workers - samplerBytes - 2 * weightBytes;
    // Idle prefixes fill the cache in the end, and the host has other uses for its memory.
    const budget = Math.min(left / 2, mostTensorBytes / largestShare);
    // Pages cost nothing until they are used.
    return Math.max(budget, modestBytes);
  }

  freeBytes(): number {
    const total = Math.min(totalmem(), process.constrainedMemory() || Number.POSITIVE_INFINITY);
    return Math.min(freemem(), total - process.memoryUsage.rss());
  }

  allocate(bytes: number): bigint {
    const memory = allocateHost(bytes);
    this.allocations.set(memory.address, memory);
    return memory.address;
  }

  free(address: bigint): void {
    freeHost(this.allocations.get(address) as HostMemory);
    this.allocations.delete(address);
  }

  copyWithin(buffers: bigint[], copies: BlockCopy[], bytes: number): void {
    for (const at of buffers) {
      for (const { from, to } of copies) copyBytes(at + BigInt(to * bytes), at + BigInt(from * bytes), bytes);
    }
  }

  release(): void {
    for (const address of this.allocations.keys()) this.free(address);
  }
}
