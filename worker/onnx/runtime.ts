// Owns onnxruntime's handles: nothing outside this folder sees one.
import { type CApi, type Handle, loadCApi } from './c-api.js';
import { CustomDomain, type CustomOperator } from './custom-operators.js';
import type { Graph } from './graph.js';
import { Session } from './session.js';

export interface RuntimeOptions {
  ortLibrary?: string;
  /** The size of the process's one thread pool. The first runtime to open decides it. */
  threads: number;
}

/** The CUDA device that a session runs on, or undefined for the CPU. */
export type Gpu = number | undefined;

/** onnxruntime, for one thread. All sessions share a thread pool, so that none spins while another works. */
export class Runtime {
  readonly api: CApi;
  readonly #env: Handle;
  readonly #domains = new Map<CustomOperator[], CustomDomain>();

  constructor(readonly options: RuntimeOptions) {
    const api = loadCApi(options.ortLibrary);
    const threading = api.create('CreateThreadingOptions');
    api.call('SetGlobalIntraOpNumThreads', threading, options.threads);
    api.call('SetGlobalInterOpNumThreads', threading, 1);
    const fatalOnly = 4;
    this.#env = api.create('CreateEnvWithGlobalThreadPools', fatalOnly, 'tokenwire', threading);
    api.release('ThreadingOptions', threading);
    this.api = api;
  }

  createSession(graph: Graph, gpu: Gpu, operators?: CustomOperator[]): Session {
    const { api } = this;
    const options = api.create('CreateSessionOptions');
    try {
      api.call('DisablePerSessionThreads', options);
      // A memory plan is kept for every combination of shapes, and ours keep changing.
      api.call('DisableMemPattern', options);
      if (gpu !== undefined) {
        this.withCudaOptions(gpu, (cuda) => api.call('SessionOptionsAppendExecutionProvider_CUDA_V2', options, cuda));
      }
      if (operators) {
        const domain = this.#domains.get(operators) ?? new CustomDomain(api, operators, this.options.threads);
        this.#domains.set(operators, domain);
        api.call('AddCustomOpDomain', options, domain.handle);
      }
      const model = graph.encode();
      return new Session(api, api.create('CreateSessionFromArray', this.#env, model, model.length, options), gpu);
    } finally {
      api.release('SessionOptions', options);
    }
  }

  /** Loads the CUDA provider. If that fails, the error names the library that is missing. */
  withCudaOptions(gpu: number, use?: (options: Handle) => void): void {
    const settings = { device_id: String(gpu), use_tf32: '0', arena_extend_strategy: 'kNextPowerOfTwo' };
    const keys = Object.keys(settings);
    const options = this.api.create('CreateCUDAProviderOptions');
    try {
      this.api.call('UpdateCUDAProviderOptions', options, keys, Object.values(settings), keys.length);
      use?.(options);
    } finally {
      this.api.release('CUDAProviderOptions', options);
    }
  }

  /** Close every session first. A process that has loaded the CUDA provider crashes at exit without this. */
  close(): void {
    for (const domain of this.#domains.values()) domain.close();
    this.api.release('Env', this.#env);
  }
}
