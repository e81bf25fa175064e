import type { Loan } from '../ground/loan.js';

/** Who asks for a generation: all that the floors below the routes know of an HTTP request, besides its fields. */
export interface Caller {
  /** The route's pattern, for logs and metrics. */
  route: string;
  /** On `performance`'s clock. */
  arrivedAt: number;
  /** Aborts if the client hangs up before it has its whole reply. */
  signal: AbortSignal;
  loan: Loan;
  stream: boolean;
  /** The client's hint that requests with the same value share a prefix. */
  affinity: string | undefined;
  timeoutMs: number | undefined;
  /** W3C trace context. */
  traceparent: string | undefined;
  tracestate: string | undefined;
}

/** Calls `listener` at once if the signal has aborted already. */
export function whenAborted(signal: AbortSignal, listener: () => void): void {
  if (signal.aborted) listener();
  else signal.addEventListener('abort', listener);
}
