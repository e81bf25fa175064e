// The body of `loadModel`'s thread.
import { parentPort, workerData } from 'node:worker_threads';
import { checkSameModel } from '../checkpoint/config.js';
import { checkTied, openWeights } from '../checkpoint/weights.js';
import { gatherIntoHugePages, unmapLargeBlocksWhenFreed } from '../onnx/pages.js';
import { Runtime } from '../onnx/runtime.js';
import { Refusal } from '../refusal.js';
import { Int8Layers } from './int8.js';
import { FloatLayers } from './layers.js';
import type { LoadOrder, LoadResult } from './loader.js';
import { modelGraph } from './model-graph.js';

const order: LoadOrder = workerData;
const runtime = new Runtime(order.runtime);
unmapLargeBlocksWhenFreed();
try {
  const { spec } = order;
  checkSameModel(order.folder, spec.config);
  const weights = openWeights(order.folder, spec.config);
  checkTied(order.folder, spec.config);
  const layers = spec.quantize ? new Int8Layers(spec, weights, runtime) : new FloatLayers(spec, weights);
  const handle = runtime.compile(modelGraph(layers), order.gpu);
  if (order.gpu === undefined) gatherIntoHugePages();
  parentPort?.postMessage({ handle } satisfies LoadResult);
} catch (error) {
  if (!(error instanceof Refusal)) throw error;
  parentPort?.postMessage({ refusal: error.message } satisfies LoadResult);
} finally {
  runtime.close();
}
