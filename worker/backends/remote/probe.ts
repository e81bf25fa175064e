/** Prose, since rounding moves the logprobs of likely tokens least. Stored probes are of this text, so it must stay. */
export const PROBE_TEXT =
  'The keeper of the lighthouse wrote down the weather every morning. On Monday the wind came from the west, and 14 ' +
  'boats left the harbour. On Tuesday only 9 did. "How many boats left in all?" his daughter asked. He added the two ' +
  'numbers, and told her that the answer was 23.';

export const MOST_PROBE_TOKENS = 64;

/** The mean gap, in nats, that is allowed between two probes of the same weights. A batch changes the order of sums. */
export function probeTolerance(precision: string): number {
  return { float32: 0.005, float16: 0.03, bfloat16: 0.1 }[precision] ?? 0.25;
}
