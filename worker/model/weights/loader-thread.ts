// The body of `loadWeights`' thread.

import { checkSameModel } from '../../architectures/config.js';
import { Refusal } from '../../ground/refusal.js';
import { checkWritten } from './damage.js';
import type { LoadOrder } from './loader.js';
import { type LoadResult, packWeights } from './packing.js';
import { openWeights } from './weights.js';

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
