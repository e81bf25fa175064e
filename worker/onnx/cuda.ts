// Device memory through the CUDA runtime, which onnxruntime's CUDA provider needs in any case.
import { loadLibrary } from './c-api.js';
import type { Device, RangeCopy } from './device.js';
import type { FloatType } from './tensor.js';

const parameters = {
  cudaGetDeviceCount: '_Out_ int *',
  cudaSetDevice: 'int',
  cudaDeviceGetAttribute: '_Out_ int *, int, int',
  cudaMemGetInfo: '_Out_ size_t *, _Out_ size_t *',
  cudaMalloc: '_Out_ void **, size_t',
  cudaMemset: 'void *, int, size_t',
  cudaMemcpy: 'void *, void *, size_t, int',
  cudaDeviceSynchronize: '',
  cudaFree: 'void *',
};
const computeCapabilityMajor = 75;
const [hostToDevice, deviceToDevice] = [1, 3];

/** Calls a function of the CUDA runtime, and throws its error. */
export type CudaRuntime = (name: keyof typeof parameters, ...values: unknown[]) => void;

export function loadCudaRuntime(): CudaRuntime {
  const library = loadLibrary('libcudart.so.13');
  const errorString = library.func('str cudaGetErrorString(int)');
  const bound = new Map(Object.entries(parameters).map(([name, list]) => [name, library.func(`int ${name}(${list})`)]));
  return (name, ...values) => {
    const error = bound.get(name)?.(...values);
    if (error) throw new Error(`${name} failed: ${errorString(error)}`);
  };
}

export function countCudaDevices(cuda: CudaRuntime): number {
  const count: [number] = [0];
  cuda('cudaGetDeviceCount', count);
  return count[0];
}

/** One GPU, for the thread that opens it. */
export class Cuda implements Device {
  readonly name: string;
  readonly #cuda: CudaRuntime;
  readonly #allocations: bigint[] = [];

  constructor(
    cuda: CudaRuntime,
    readonly gpu: number,
  ) {
    this.name = `cuda:${gpu}`;
    this.#cuda = cuda;
    cuda('cudaSetDevice', gpu);
  }

  /** Attention has no float32 kernel on CUDA, and bfloat16 needs Ampere. */
  precision(stored: FloatType): FloatType {
    const major: [number] = [0];
    this.#cuda('cudaDeviceGetAttribute', major, computeCapabilityMajor, this.gpu);
    return stored === 'float16' || major[0] < 8 ? 'float16' : 'bfloat16';
  }

  freeMemory(): number {
    const free = [0];
    this.#cuda('cudaMemGetInfo', free, [0]);
    return Number(free[0]);
  }

  allocate(bytes: number): bigint {
    const address: [bigint] = [0n];
    this.#cuda('cudaMalloc', address, bytes);
    this.#allocations.push(address[0]);
    this.#cuda('cudaMemset', address[0], 0, bytes);
    this.#cuda('cudaDeviceSynchronize');
    return address[0];
  }

  upload(to: bigint, from: bigint | Uint8Array, bytes: number): void {
    this.#cuda('cudaMemcpy', to, from, bytes, hostToDevice);
    this.#cuda('cudaDeviceSynchronize');
  }

  copyWithin(buffers: bigint[], copies: RangeCopy[]): void {
    for (const { from, to, bytes } of copies) {
      for (const at of buffers) this.#cuda('cudaMemcpy', at + BigInt(to), at + BigInt(from), bytes, deviceToDevice);
    }
    // These calls return early, and onnxruntime's stream does not wait for the default one.
    this.#cuda('cudaDeviceSynchronize');
  }

  close(): void {
    for (const address of this.#allocations.splice(0)) this.#cuda('cudaFree', address);
  }
}
