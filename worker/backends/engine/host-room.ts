// How much of the host's memory is left for a snapshot, or for an adapter's merged weights.

export interface HostPlan {
  /** This worker's share of the free memory, on a device where taking too much would not fail but kill. */
  freeBytes: number | undefined;
  /** The size of one set of weights. */
  weightBytes: number;
  /** All else that the worker has or will have: the full cache, the int8 copy, snapshots and adapters. */
  otherBytes: number;
}

/** Room is kept for an update to be staged, and for what is not resident yet: a page costs nothing until it is used. */
export function hostRoom({ freeBytes = Infinity, weightBytes, otherBytes }: HostPlan): number {
  const promised = weightBytes + otherBytes - process.memoryUsage.rss();
  return Math.max(freeBytes - weightBytes - Math.max(promised, 0), 0);
}
