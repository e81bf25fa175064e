// Owns onnxruntime's handles: nothing outside this folder sees one.

import type { Gpu } from '../../devices/device.js';
import { usableCores } from '../usable-cores.js';
import { type CApi, type Handle, loadCApi } from './c-api.js';
import { CustomDomain, type CustomOperator } from './custom-operators.js';
import type { Graph } from './graph.js';
import { Session } from './session.js';

export interface RuntimeOptions {
  ortLibrary?: string;
  /** The size of the process's one thread pool. The first runtime to open decides it. */
  threads: number;
}

export interface SessionSettings {
  operators?: CustomOperator[];
  /** Runs can be captured as CUDA graphs. */
  captures?: boolean;
}

/** Otherwise products are summed in float16. */
const webGpuSettings = { enableMatmulFp32Accumulation: '1' };

/** onnxruntime, for one thread. All sessions share a thread pool, so that none spins while another works. */
export class Runtime {
  readonly api: CApi;
  readonly #env: Handle;
  readonly #sessions = new Set<Session>();
  readonly #domains = new Map<CustomOperator[], CustomDomain>();

  constructor(readonly options: RuntimeOptions) {
    const api = loadCApi(options.ortLibrary);
    const threading = api.create('CreateThreadingOptions');
    api.call('SetGlobalIntraOpNumThreads', threading, options.threads);
    api.call('SetGlobalInterOpNumThreads', threading, 1);
    // With more threads than cores, one that spins for work holds up one that has work.
    if (options.threads > usableCores()) api.call('SetGlobalSpinControl', threading, 0);
    const fatalOnly = 4;
    this.#env = api.create('CreateEnvWithGlobalThreadPools', fatalOnly, 'tokenwire', threading);
    api.release('ThreadingOptions', threading);
    this.api = api;
  }

  createSession(graph: Graph, gpu: Gpu, { operators, captures = false }: SessionSettings = {}): Session {
    const { api } = this;
    const options = api.create('CreateSessionOptions');
    try {
      api.call('DisablePerSessionThreads', options);
      // A memory plan is kept for every combination of shapes, and ours keep changing.
      api.call('DisableMemPattern', options);
      if (gpu !== undefined) this.#addProvider(options, gpu, captures);
      if (operators) {
        const domain = this.#domains.get(operators) ?? new CustomDomain(api, operators, this.options.threads);
        this.#domains.set(operators, domain);
        api.call('AddCustomOpDomain', options, domain.handle);
      }
      const model = graph.encode();
      const handle = api.create('CreateSessionFromArray', this.#env, model, model.length, options);
      const session: Session = new Session(api, handle, gpu, () => this.#sessions.delete(session));
      this.#sessions.add(session);
      return session;
    } finally {
      api.release('SessionOptions', options);
    }
  }

  /** What the open sessions have taken of a CUDA device for the values within a run. They never give any back. */
  arenaBytes(): number {
    return [...this.#sessions].reduce((sum, session) => sum + session.arenaBytes(), 0);
  }

  /** Loads the CUDA provider. If that fails, the error names the library that is missing. */
  withCudaOptions(gpu: number, use?: (options: Handle) => void, captures = false): void {
    const settings = {
      device_id: String(gpu),
      use_tf32: '0',
      // An arena that grew by just what was asked for would grow with every new batch size.
      arena_extend_strategy: 'kNextPowerOfTwo',
      enable_cuda_graph: String(Number(captures)),
    };
    const keys = Object.keys(settings);
    const options = this.api.create('CreateCUDAProviderOptions');
    try {
      this.api.call('UpdateCUDAProviderOptions', options, keys, Object.values(settings), keys.length);
      use?.(options);
    } finally {
      this.api.release('CUDAProviderOptions', options);
    }
  }

  /** A process that has loaded the CUDA provider crashes at exit without this. */
  close(): void {
    for (const session of this.#sessions) session.close();
    for (const domain of this.#domains.values()) domain.close();
    this.api.release('Env', this.#env);
  }

  #addProvider(options: Handle, gpu: number | 'webgpu', captures: boolean): void {
    const { api } = this;
    // A node that the GPU lacks would otherwise run on the CPU without a word.
    api.call('AddSessionConfigEntry', options, 'session.disable_cpu_ep_fallback', '1');
    if (gpu === 'webgpu') {
      const [keys, values] = [Object.keys(webGpuSettings), Object.values(webGpuSettings)];
      api.call('SessionOptionsAppendExecutionProvider', options, 'WebGPU', keys, values, keys.length);
    } else {
      const append = (cuda: Handle) => api.call('SessionOptionsAppendExecutionProvider_CUDA_V2', options, cuda);
      this.withCudaOptions(gpu, append, captures);
    }
  }
}
