// Device memory through the CUDA runtime, which onnxruntime's CUDA provider needs in any case.
import { loadLibrary } from '../../ground/onnx/c-api.js';
import type { Runtime } from '../../ground/onnx/runtime.js';
import type { FloatType } from '../../ground/onnx/tensor.js';
import { type BlockCopy, type Device, type Memory, OutOfMemory } from '../device.js';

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
const [hostToDevice, deviceToHost, deviceToDevice] = [1, 2, 3];
const noMemory = 2;

/** Calls a function of the CUDA runtime, and throws its error. */
export type CudaRuntime = (name: keyof typeof parameters, ...values: unknown[]) => void;

export function loadCudaRuntime(): CudaRuntime {
  const library = loadLibrary('libcudart.so.13');
  const errorString = library.func('str cudaGetErrorString(int)');
  const clearError = library.func('int cudaGetLastError()');
  const bound = new Map(Object.entries(parameters).map(([name, list]) => [name, library.func(`int ${name}(${list})`)]));
  return (name, ...values) => {
    const error = bound.get(name)?.(...values);
    if (!error) return;
    // Otherwise onnxruntime would take it for the error of its next kernel.
    clearError();
    throw new (error === noMemory ? OutOfMemory : Error)(`${name} failed: ${errorString(error)}`);
  };
}

export function countCudaDevices(cuda: CudaRuntime): number {
  const count: [number] = [0];
  cuda('cudaGetDeviceCount', count);
  return count[0];
}

/** For the CUDA context, cuBLAS, cuDNN and captured graphs, which do not say what they take. */
const unseenBytes = 2 ** 30;

/** One GPU, for the thread that opens it. No other thread calls CUDA. */
export class Cuda implements Device {
  readonly name: string;
  readonly replays = true;
  readonly #cuda: CudaRuntime;
  /** Each one's bytes. */
  readonly #allocations = new Map<bigint, number>();

  constructor(
    cuda: CudaRuntime,
    readonly gpu: number,
    private readonly runtime: Runtime,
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

  /** What is held is counted up, since a fall in what is free may be another process's doing. */
  memory(): Memory {
    const [free, total] = [[0], [0]];
    this.#cuda('cudaMemGetInfo', free, total);
    let held = unseenBytes + this.runtime.arenaBytes();
    for (const bytes of this.#allocations.values()) held += bytes;
    return { free: Number(free[0]), total: Number(total[0]), held };
  }

  allocate(bytes: number): bigint {
    const address: [bigint] = [0n];
    this.#cuda('cudaMalloc', address, bytes);
    this.#allocations.set(address[0], bytes);
    this.#cuda('cudaMemset', address[0], 0, bytes);
    this.#finish();
    return address[0];
  }

  free(address: bigint): void {
    this.#cuda('cudaFree', address);
    this.#allocations.delete(address);
  }

  upload(to: bigint, from: bigint | Uint8Array, bytes: number): void {
    this.#cuda('cudaMemcpy', to, from, bytes, hostToDevice);
    this.#finish();
  }

  download(to: bigint, from: bigint, bytes: number): void {
    this.#cuda('cudaMemcpy', to, from, bytes, deviceToHost);
  }

  copyWithin(buffers: bigint[], copies: BlockCopy[], bytes: number): void {
    for (const { from, to } of copies) {
      const [target, source] = [BigInt(to * bytes), BigInt(from * bytes)];
      for (const at of buffers) this.#cuda('cudaMemcpy', at + target, at + source, bytes, deviceToDevice);
    }
    this.#finish();
  }

  release(): void {
    for (const address of this.#allocations.keys()) this.free(address);
  }

  /** Writes to the device return early, and onnxruntime's streams do not wait for the default one. */
  #finish(): void {
    this.#cuda('cudaDeviceSynchronize');
  }
}
