// The CUDA runtime, which onnxruntime's CUDA provider needs in any case.
import { loadLibrary } from '../../ground/onnx/c-api.js';
import { OutOfMemory } from '../../ground/out-of-memory.js';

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
