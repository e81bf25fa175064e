// The body of `loadWeights`' thread.

import { parentPort, workerData } from 'node:worker_threads';
import { checkSameModel } from '../checkpoint/config.js';
import { checkWritten } from '../checkpoint/damage.js';
import { openWeights } from '../checkpoint/weights.js';
import { Refusal } from '../refusal.js';
import type { LoadOrder } from './loader.js';
import { type LoadResult, packWeights } from './packing.js';

const { folder, config, layout }: LoadOrder = workerData;
try {
  const weights = openWeights(folder, checkSameModel(folder, config));
  checkWritten(weights);
  parentPort?.postMessage(packWeights(layout, weights) satisfies LoadResult);
} catch (error) {
  if (!(error instanceof Refusal)) throw error;
  parentPort?.postMessage({ refusal: error.message } satisfies LoadResult);
}
