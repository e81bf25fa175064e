import type { CApi, Handle } from '../../ground/onnx/c-api.js';
import type { Provider } from '../../ground/onnx/provider.js';
import type { Runtime } from '../../ground/onnx/runtime.js';
import { countCudaDevices, loadCudaRuntime } from './cuda-runtime.js';

export function cudaProvider(gpu: number): Provider {
  return {
    memory: ['Cuda', gpu],
    hasArena: true,
    append: (api, options, captures) =>
      withOptions(api, gpu, captures, (cuda) =>
        api.call('SessionOptionsAppendExecutionProvider_CUDA_V2', options, cuda),
      ),
  };
}

/** How many GPUs this build of onnxruntime can use, and if none, why not. */
export function findGpus({ api }: Runtime): { count: number; obstacle?: string } {
  try {
    withOptions(api, 0, false);
    return { count: countCudaDevices(loadCudaRuntime()) };
  } catch (error) {
    // onnxruntime puts its own source location before the loader's words.
    return { count: 0, obstacle: (error as Error).message.replace(/^.*(?=Failed to load library)/s, '') };
  }
}

/** Loads the provider. If that fails, the error names the library that is missing. */
function withOptions(api: CApi, gpu: number, captures: boolean, use?: (options: Handle) => void): void {
  const settings = {
    device_id: String(gpu),
    use_tf32: '0',
    // An arena that grew by just what was asked for would grow with every new batch size.
    arena_extend_strategy: 'kNextPowerOfTwo',
    enable_cuda_graph: String(Number(captures)),
  };
  const keys = Object.keys(settings);
  const options = api.create('CreateCUDAProviderOptions');
  try {
    api.call('UpdateCUDAProviderOptions', options, keys, Object.values(settings), keys.length);
    use?.(options);
  } finally {
    api.release('CUDAProviderOptions', options);
  }
}
