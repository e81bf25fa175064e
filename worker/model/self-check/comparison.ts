// Compares what a device has scored with what the CPU has.

import type { Cell } from '../../../proto/columns.js';
import { v1 } from '../../../proto/contract.js';
import type { SampleRow, Scored } from '../sampler/sample-row.js';

export interface Gaps {
  mean: number;
  largest: number;
}

export interface CheckResult extends Gaps {
  name: string;
  positions: number;
  limits: Gaps;
  passed: boolean;
}

export type Pair = [actual: Scored | undefined, expected: Scored | undefined];

/**
 * About twice what rounding alone gives on the generated model. transformers in bfloat16 has a mean gap of 0.019 and a
 * largest of 0.14. WebGPU, whose attention also sums in float16, has 0.006 and 0.04.
 */
export const limitsOf = {
  float32: { mean: 1e-4, largest: 1e-3 },
  float16: { mean: 0.015, largest: 0.1 },
  bfloat16: { mean: 0.04, largest: 0.3 },
};

export const alternatives = 5;

export function sampleRow(settings: v1.Sampling.$Properties): SampleRow {
  const sampling = new v1.Sampling({
    temperature: 1,
    topP: 1,
    repetitionPenalty: 1,
    logprobs: alternatives,
    ...settings,
  });
  return { sampling, seed: { low: 1, high: 0 }, choiceIndex: 0, position: 0, outputLength: 0 };
}

/** Alternatives are compared rank by rank, since rounding may swap two that nearly tie. */
export function compare(name: string, pairs: Pair[], limits: Gaps): CheckResult {
  const listOf = (cell: Cell = []) => (typeof cell === 'number' ? [cell] : Array.from(cell));
  const logprobs = ({ logprob, top, cells }: Scored) => [
    logprob,
    ...(top?.logprobs ?? []),
    ...listOf(cells?.sampling_mask_logprobs),
  ];
  const maskOf = ({ cells }: Scored) => listOf(cells?.sampling_mask).sort().join();
  const gaps = pairs.flatMap(([actual, expected]) => {
    if (!actual || !expected || actual.fault || actual.tokenId !== expected.tokenId) return Infinity;
    const found = logprobs(actual);
    const wanted = logprobs(expected);
    if (found.length !== wanted.length || maskOf(actual) !== maskOf(expected)) return Infinity;
    return wanted.map((logprob, at) => Math.abs(logprob - (found[at] as number)));
  });
  const mean = gaps.reduce((a, b) => a + b) / gaps.length;
  const largest = Math.max(...gaps);
  return {
    name,
    positions: pairs.length,
    mean,
    largest,
    limits,
    passed: mean <= limits.mean && largest <= limits.largest,
  };
}
