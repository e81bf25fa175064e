// onnxruntime's C API, through koffi. The stock binding copies every output, which for us is the whole KV cache.
import { createRequire } from 'node:module';
import { dirname, join } from 'node:path';
import koffi, { type LibraryHandle } from 'koffi';
import { OutOfMemory } from '../out-of-memory.js';

/** A pointer to one of onnxruntime's objects. It is valid on every thread of the process. */
export type Handle = bigint;

const apiVersion = 24;
const out = '_Out_ void **';

/** Each function's position in the OrtApi table, which only ever grows, and its parameters. */
const functions = {
  CreateSessionFromArray: [8, `void *, void *, size_t, void *, ${out}`],
  Run: [9, 'void *, void *, str *, void **, size_t, str *, size_t, void **'],
  CreateSessionOptions: [10, out],
  DisableMemPattern: [17, 'void *'],
  CreateCustomOpDomain: [26, `str, ${out}`],
  CustomOpDomain_Add: [27, 'void *, void *'],
  AddCustomOpDomain: [28, 'void *, void *'],
  CreateRunOptions: [39, out],
  CreateTensorWithDataAsOrtValue: [49, `void *, void *, size_t, int64_t *, size_t, int, ${out}`],
  GetTensorMutableData: [51, `void *, ${out}`],
  CreateMemoryInfo: [68, `str, int, int, int, ${out}`],
  AllocatorAlloc: [75, `void *, size_t, ${out}`],
  AllocatorFree: [76, 'void *, void *'],
  KernelContext_GetInput: [90, `void *, size_t, ${out}`],
  KernelContext_GetOutput: [91, `void *, size_t, int64_t *, size_t, ${out}`],
  CreateEnvWithGlobalThreadPools: [119, `int, str, void *, ${out}`],
  DisablePerSessionThreads: [120, 'void *'],
  CreateThreadingOptions: [121, out],
  AddSessionConfigEntry: [130, 'void *, str, str'],
  CreateAllocator: [131, `void *, void *, ${out}`],
  SetGlobalIntraOpNumThreads: [147, 'void *, int'],
  SetGlobalInterOpNumThreads: [148, 'void *, int'],
  SetGlobalSpinControl: [149, 'void *, int'],
  AddRunConfigEntry: [165, 'void *, str, str'],
  SessionOptionsAppendExecutionProvider_CUDA_V2: [204, 'void *, void *'],
  CreateCUDAProviderOptions: [205, out],
  UpdateCUDAProviderOptions: [206, 'void *, str *, str *, size_t'],
  SessionOptionsAppendExecutionProvider: [216, 'void *, str, str *, str *, size_t'],
  KernelContext_ParallelFor: [274, 'void *, void *, size_t, size_t, void *'],
  GetTensorSizeInBytes: [318, `void *, ${out}`],
  AllocatorGetStats: [319, `void *, ${out}`],
} as const;

const destructors = {
  Env: 92,
  Status: 93,
  MemoryInfo: 94,
  Session: 95,
  Value: 96,
  RunOptions: 97,
  SessionOptions: 100,
  CustomOpDomain: 101,
  ThreadingOptions: 122,
  Allocator: 132,
  CUDAProviderOptions: 208,
  KeyValuePairs: 300,
} as const;

/** How onnxruntime's arenas, CUDA and its libraries say so. */
const lacksMemory = /Failed to allocate memory|out of memory|ALLOC(ATION)?_FAILED|bad_alloc/;

type Native<Result> = (...parameters: unknown[]) => Result;

export interface CApi {
  readonly library: string;
  readonly version: string;
  /** Throws onnxruntime's message if the function fails. */
  call(name: keyof typeof functions, ...parameters: unknown[]): void;
  /** Calls a function that returns a pointer through its last parameter. */
  create(name: keyof typeof functions, ...parameters: unknown[]): Handle;
  release(kind: keyof typeof destructors, handle: Handle): void;
  /** A function's address, for native code to call. */
  address(name: keyof typeof functions): Handle;
  /** Looks a key up in an OrtKeyValuePairs. */
  lookUp(pairs: Handle, key: string): string | null;
  /** An error for a callback to return. */
  failure(message: string): Handle;
}

// Kernels run on koffi's stack, and koffi takes settings only before its first library.
koffi.config({ sync_stack_size: 16 * 1024 * 1024 });

export function loadCApi(library = bundledLibrary()): CApi {
  setLibraryEnvironment();
  const base = loadLibrary(library).func('void *OrtGetApiBase()')();
  const version = entry<string>(base, 1, 'str ()')();
  const table = entry<Handle | null>(base, 0, 'void *(uint32_t)')(apiVersion);
  if (!table) throw new Error(`${library} is onnxruntime ${version}, but 1.${apiVersion} or later is needed.`);

  const errorMessage = entry<string>(table, 2, 'str (void *)');
  const createStatus = entry<Handle>(table, 0, 'void *(int, str)');
  const bound = new Map<string, Native<Handle | null>>();
  for (const [name, [at, list]] of Object.entries(functions)) bound.set(name, entry(table, at, `void *(${list})`));
  for (const [name, at] of Object.entries(destructors)) bound.set(name, entry(table, at, 'void (void *)'));

  const api: CApi = {
    library,
    version,
    call(name, ...parameters) {
      const status = bound.get(name)?.(...parameters);
      if (!status) return;
      const message = errorMessage(status).trim();
      api.release('Status', status);
      throw lacksMemory.test(message) ? new OutOfMemory(message) : new Error(message);
    },
    create(name, ...parameters) {
      const result: [Handle] = [0n];
      api.call(name, ...parameters, result);
      return result[0];
    },
    release: (kind, handle) => void bound.get(kind)?.(handle),
    address: (name) => addressAt(table, functions[name][0]),
    lookUp: entry(table, 297, 'str (void *, str)'),
    failure: (message) => createStatus(1, message),
  };
  return api;
}

function entry<Result>(table: Handle, position: number, prototype: string): Native<Result> {
  return koffi.decode(addressAt(table, position), koffi.proto(prototype));
}

function addressAt(table: Handle, position: number): Handle {
  return koffi.decode(table, position * koffi.sizeof('void *'), 'void *');
}

/** koffi unloads a library once its handle is collected. */
const loaded = new Map<string | null, LibraryHandle>();

/** `null` stands for the process itself. */
export function loadLibrary(file: string | null): LibraryHandle {
  try {
    const library = loaded.get(file) ?? koffi.load(file);
    loaded.set(file, library);
    return library;
  } catch (error) {
    throw new Error(`Cannot load ${file}: ${(error as Error).message}`);
  }
}

/** Only the main thread's `process.env` reaches native code, so call this there before a thread loads the library. */
export function setLibraryEnvironment(): void {
  if (process.env.ORT_DISABLE_TELEMETRY !== '1') process.env.ORT_DISABLE_TELEMETRY = '1';
}

function bundledLibrary(): string {
  const files: Record<string, string> = { darwin: 'libonnxruntime.1.dylib', win32: 'onnxruntime.dll' };
  const root = dirname(createRequire(import.meta.url).resolve('onnxruntime-node/package.json'));
  return join(root, 'bin/napi-v6', process.platform, process.arch, files[process.platform] ?? 'libonnxruntime.so.1');
}
