// Owns onnxruntime's handles: nothing outside this folder sees one, except to carry a session to another thread.
import koffi from 'koffi';
import { type CApi, type Handle, loadCApi } from './c-api.js';
import type { Graph, Weight } from './graph.js';
import { byteLength, elementTypes, type Tensor } from './tensor.js';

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

  createSession(graph: Graph, gpu: Gpu): Session {
    return new Session(this.api, this.compile(graph, gpu), gpu);
  }

  /** Builds a session that any thread may then wrap in a `Session`. It refers to no file and no memory of ours. */
  compile(graph: Graph, gpu: Gpu): Handle {
    const { api } = this;
    const options = api.create('CreateSessionOptions');
    const afterwards = [() => api.release('SessionOptions', options)];
    try {
      api.call('DisablePerSessionThreads', options);
      // A memory plan is kept for every combination of shapes, and ours keep changing.
      api.call('DisableMemPattern', options);
      // Casts of weights must fold at load, however large they are.
      const foldingLimit = 'optimization.constant_folding_max_output_size_in_bytes';
      api.call('AddSessionConfigEntry', options, foldingLimit, String(Number.MAX_SAFE_INTEGER));
      if (gpu !== undefined) {
        this.withCudaOptions(gpu, (cuda) => api.call('SessionOptionsAppendExecutionProvider_CUDA_V2', options, cuda));
      }
      for (const [name, weight] of graph.weights) this.#addWeight(options, name, weight, afterwards);
      const model = graph.encode();
      return api.create('CreateSessionFromArray', this.#env, model, model.length, options);
    } finally {
      for (const release of afterwards) release();
    }
  }

  /** Loads the CUDA provider. If that fails, the error names the library that is missing. */
  withCudaOptions(gpu: number, use?: (options: Handle) => void): void {
    const settings = { device_id: String(gpu), use_tf32: '0', arena_extend_strategy: 'kSameAsRequested' };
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
    this.api.release('Env', this.#env);
  }

  /** onnxruntime copies the weight while it builds the session, so the memory is needed only until then. */
  #addWeight(options: Handle, name: string, weight: Weight, afterwards: (() => void)[]): void {
    const { api } = this;
    const data: bigint = koffi.alloc('uint8_t', byteLength(weight));
    afterwards.push(() => koffi.free(data));
    weight.fill(new Uint8Array(koffi.view(data, byteLength(weight))));
    const memory = api.create('CreateMemoryInfo', 'Cpu', 0, 0, 0);
    const value = createValue(api, memory, { ...weight, data });
    api.call('AddExternalInitializers', options, [name], [value], 1);
    api.release('Value', value);
    api.release('MemoryInfo', memory);
  }
}

export class Session {
  readonly #api: CApi;
  readonly #handle: Handle;
  readonly #hostMemory: Handle;
  readonly #deviceMemory: Handle;

  constructor(api: CApi, handle: Handle, gpu: Gpu) {
    this.#api = api;
    this.#handle = handle;
    this.#hostMemory = api.create('CreateMemoryInfo', 'Cpu', 0, 0, 0);
    this.#deviceMemory = api.create('CreateMemoryInfo', gpu === undefined ? 'Cpu' : 'Cuda', 0, gpu ?? 0, 0);
  }

  /** Blocks until the results are in `outputs`. A tensor that is both an input and an output is updated in place. */
  run(inputs: Record<string, Tensor>, outputs: Record<string, Tensor>): void {
    const values = new Map<Tensor, Handle>();
    const wrap = (tensor: Tensor) => {
      const memory = typeof tensor.data === 'bigint' ? this.#deviceMemory : this.#hostMemory;
      const value = values.get(tensor) ?? createValue(this.#api, memory, tensor);
      values.set(tensor, value);
      return value;
    };
    try {
      const [given, wanted] = [Object.values(inputs).map(wrap), Object.values(outputs).map(wrap)];
      const [inputNames, outputNames] = [Object.keys(inputs), Object.keys(outputs)];
      this.#api.call('Run', this.#handle, null, inputNames, given, given.length, outputNames, wanted.length, wanted);
    } finally {
      for (const value of values.values()) this.#api.release('Value', value);
    }
  }

  close(): void {
    this.#api.release('Session', this.#handle);
    this.#api.release('MemoryInfo', this.#hostMemory);
    this.#api.release('MemoryInfo', this.#deviceMemory);
  }
}

/** Stands in for an empty array, which has no address. */
const nothing = new Uint8Array(128);

function createValue(api: CApi, memory: Handle, tensor: Tensor): Handle {
  const { type, shape, data } = tensor;
  const bytes = typeof data === 'bigint' ? byteLength(tensor) : data.byteLength;
  const pointer = typeof data === 'bigint' || bytes > 0 ? data : nothing;
  const { code } = elementTypes[type];
  return api.create('CreateTensorWithDataAsOrtValue', memory, pointer, bytes, shape, shape.length, code);
}
