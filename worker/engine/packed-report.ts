// A report on its way between threads. Cloning an object for each of hundreds of sequences would slow every step down.
import type { StepReport } from '../backend.js';

export interface PackedReport extends StepReport {
  /** The updates that have only tokens: for each its attempt, its start, two counts, the IDs and the logprobs. */
  plain: Float64Array;
}

export function packReport(report: StepReport): PackedReport {
  const numbers: number[] = [];
  const updates = report.updates.filter((update) => {
    const { attempt, start, tokenIds, logprobs, topLogprobs, promptScores, cachedTokens, finishReason } = update;
    if (!tokenIds || !logprobs || topLogprobs?.length || promptScores || finishReason) return true;
    if (cachedTokens !== undefined || update.rawLogprobs?.length) return true;
    numbers.push(attempt as number, start as number, tokenIds.length, logprobs.length);
    for (const id of tokenIds) numbers.push(id);
    for (const logprob of logprobs) numbers.push(logprob);
    return false;
  });
  return { ...report, updates, plain: new Float64Array(numbers) };
}

export function unpackReport({ plain, ...report }: PackedReport): StepReport {
  let at = 0;
  const take = (count: number) => {
    const values: number[] = [];
    while (values.length < count) values.push(plain[at++] as number);
    return values;
  };
  while (at < plain.length) {
    const [attempt, start, ids = 0, logprobs = 0] = take(4);
    report.updates.push({ attempt, start, tokenIds: take(ids), logprobs: take(logprobs), topLogprobs: [] });
  }
  return report;
}
