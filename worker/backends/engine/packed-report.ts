// A report on its way between threads. Cloning an object for each of hundreds of sequences would slow every step down.
import type { StepReport } from '../backend.js';

export interface PackedReport extends StepReport {
  /** The updates that have only tokens: for each its attempt, its start, two counts, the IDs and the logprobs. */
  plain: Float64Array;
}

const packedFields = new Set(['attempt', 'start', 'tokenIds', 'logprobs']);

export function packReport(report: StepReport): PackedReport {
  const numbers: number[] = [];
  const updates = report.updates.filter((update) => {
    const { attempt, start, tokenIds, logprobs } = update;
    if (!tokenIds || !logprobs || hasMore(update)) return true;
    numbers.push(attempt as number, start as number, tokenIds.length, logprobs.length);
    for (const id of tokenIds) numbers.push(id);
    for (const logprob of logprobs) numbers.push(logprob);
    return false;
  });
  return { ...report, updates, plain: new Float64Array(numbers) };
}

/** Whether it says anything that is not packed, whatever the field. */
function hasMore(update: StepReport['updates'][number]): boolean {
  for (const name in update) {
    const value = update[name as keyof typeof update];
    if (!packedFields.has(name) && value !== undefined && !(Array.isArray(value) && value.length === 0)) return true;
  }
  return false;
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
