// The body of `loadWeights`' thread.

import { checkSameModel } from '../checkpoint/config.js';
import { checkWritten } from '../checkpoint/damage.js';
import { openWeights } from '../checkpoint/weights.js';
import { Refusal } from '../refusal.js';
import type { LoadOrder } from './loader.js';
import { type LoadResult, packWeights } from './packing.js';

export function loadUpdate({ folder, config, layout }: LoadOrder): LoadResult {
  try {
    const weights = openWeights(folder, checkSameModel(folder, config));
    checkWritten(weights);
    return packWeights(layout, weights);
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    return { refusal: error.message };
  }
}
