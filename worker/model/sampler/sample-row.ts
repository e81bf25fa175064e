// What goes into the sampler, and what comes out.

import type { Alternatives, Cells } from '../../../proto/columns.js';
import type { v1 } from '../../../proto/contract.js';
import type { Restriction } from '../constraints/constraint.js';
import type { DrawKey } from './noise.js';
/** All that decides one sequence's next token, apart from the logits. */
export interface SampleRow extends DrawKey {
  sampling: v1.Sampling;
  /** How many tokens the output has so far. */
  outputLength: number;
  restriction?: Restriction;
  /** With penalties: how often the output has each token. Those that only the prompt has count 0. */
  counts?: ReadonlyMap<number, number>;
}

export interface Scored {
  tokenId: number;
  logprob: number;
  /** 1 for the most likely token. Only given with the model's own logprobs. */
  rank?: number;
  top?: Alternatives;
  /** Its cells of the columns that `Sampling.columns` names. */
  cells?: Cells;
  /** If set, the numbers mean nothing: the model's logits were not finite, or no token was left to draw. */
  fault?: 'model' | 'settings';
}
