// The body of `loadModel`'s thread.
import { parentPort, workerData } from 'node:worker_threads';
import { openWeights } from '../checkpoint/weights.js';
import { Runtime } from '../onnx/runtime.js';
import { Refusal } from '../refusal.js';
import type { LoadOrder, LoadResult } from './loader.js';
import { modelGraph } from './model-graph.js';

const order: LoadOrder = workerData;
const runtime = new Runtime(order.runtime);
try {
  const graph = modelGraph(order.spec, openWeights(order.folder, order.spec.config));
  parentPort?.postMessage({ handle: runtime.compile(graph, order.gpu) } satisfies LoadResult);
} catch (error) {
  if (!(error instanceof Refusal)) throw error;
  parentPort?.postMessage({ refusal: error.message } satisfies LoadResult);
} finally {
  runtime.close();
}
