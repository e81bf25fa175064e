import { once } from 'node:events';
import { Worker } from 'node:worker_threads';
import type { Handle } from '../onnx/c-api.js';
import { type Gpu, type Runtime, type RuntimeOptions, Session } from '../onnx/runtime.js';
import { Refusal } from '../refusal.js';
import type { ModelSpec } from './model-graph.js';

export interface LoadOrder {
  folder: string;
  spec: ModelSpec;
  gpu: Gpu;
  runtime: RuntimeOptions;
}

export type LoadResult = { handle: Handle } | { refusal: string };

/** Reads, verifies and compiles a checkpoint on a thread of its own, so that the calling thread goes on serving. */
export async function loadModel(runtime: Runtime, gpu: Gpu, spec: ModelSpec, folder: string): Promise<Session> {
  const workerData: LoadOrder = { folder, spec, gpu, runtime: runtime.options };
  const thread = new Worker(new URL('./loader-thread.js', import.meta.url), { workerData, execArgv: [] });
  const [[result]] = (await Promise.all([once(thread, 'message'), once(thread, 'exit')])) as [[LoadResult], unknown];
  if ('refusal' in result) throw new Refusal(result.refusal);
  return new Session(runtime.api, result.handle, gpu);
}
