import type { Logger } from 'pino';
import { settingBoundToOutput, v1 } from '../../proto/contract.js';
import type { SequenceMetrics } from './metrics.js';

export interface SequenceObserver {
  logger: Logger;
  metrics: SequenceMetrics;
}

const OUTCOMES = ['cancelled', 'stop', 'length', 'abort', 'error'];

/** What names a request in the logs of both the gateway and the worker. */
export function logContext({ requestId, traceparent }: v1.Submission): { requestId: string; traceId?: string } {
  return { requestId, traceId: /^[0-9a-f]{2}-([0-9a-f]{32})-/.exec(traceparent)?.[1] };
}

/** One submission's share of the queue, and the log line that is written when its last sequence ends. */
export class RequestRecord {
  readonly context: ReturnType<typeof logContext>;
  readonly adapter: string;
  readonly snapshot: string;
  readonly abortId: string | undefined;
  readonly arrival = performance.now();
  /** The prompt counts once, until the last sequence has left the queue. */
  readonly queuedTokens: number;
  private readonly promptTokens: number;
  private readonly outcomes: Record<string, number> = {};
  private outputTokens = 0;
  private waiting: number;
  private live: number;
  private readonly needsOutput: boolean;
  /** Whether any of its sequences has left the queue to run. */
  begun = false;

  constructor(
    submission: v1.Submission,
    readonly observer: SequenceObserver,
  ) {
    const { promptIds, sequences } = submission;
    this.context = logContext(submission);
    this.adapter = submission.adapter;
    this.snapshot = submission.snapshot;
    this.abortId = submission.abortId || undefined;
    this.promptTokens = promptIds.length;
    this.queuedTokens = sequences.reduce((sum, { outputIds }) => sum + outputIds.length, promptIds.length);
    this.waiting = this.live = sequences.length;
    this.needsOutput = settingBoundToOutput(submission) !== undefined;
  }

  /** Whether an engine that reads output as prompt could no longer take it over. */
  get boundToOutput(): boolean {
    return this.begun && this.needsOutput;
  }

  sequence(resumedTokens: number): SequenceRecord {
    return new SequenceRecord(this, resumedTokens);
  }

  /** Returns the prompt tokens that leave the queue with one more sequence. */
  dequeue(): number {
    return --this.waiting === 0 ? this.promptTokens : 0;
  }

  end(outcome: string, outputTokens: number): void {
    this.outcomes[outcome] = (this.outcomes[outcome] ?? 0) + 1;
    this.outputTokens += outputTokens;
    if (--this.live > 0) return;
    const summary = { promptTokens: this.promptTokens, outputTokens: this.outputTokens, outcomes: this.outcomes };
    const ms = Math.round(performance.now() - this.arrival);
    this.observer.logger.info({ ...this.context, ...summary, ms }, 'request ended');
  }
}

/** One sequence's progress and timings. `start` and `end` return how many tokens have just left the queue. */
export class SequenceRecord {
  private queued = true;
  private sampled = 0;
  private firstTokenAt = 0;

  constructor(
    readonly request: RequestRecord,
    private readonly resumedTokens: number,
  ) {}

  /** The output position of the next token. */
  get position(): number {
    return this.resumedTokens + this.sampled;
  }

  start(): number {
    this.request.begun = true;
    if (this.queued) this.request.observer.metrics.queueTime.observe(secondsSince(this.request.arrival));
    return this.dequeue();
  }

  advance(tokens: number): void {
    if (tokens > 0 && this.sampled === 0) {
      this.firstTokenAt = performance.now();
      this.request.observer.metrics.timeToFirstToken.observe(secondsSince(this.request.arrival));
    }
    this.sampled += tokens;
  }

  /** A sequence that is cancelled has no last update. */
  end(last?: v1.SequenceUpdate.$Properties): number {
    const { metrics, logger } = this.request.observer;
    const outcome = OUTCOMES[last?.finishReason ?? 0] as string;
    metrics.ended.inc({ outcome });
    if (this.sampled > 1) metrics.timePerToken.observe(secondsSince(this.firstTokenAt) / (this.sampled - 1));
    // Other errors are the client's to read, and may quote its request.
    if (last?.error?.code === v1.ErrorCode.ERROR_CODE_INTERNAL) {
      logger.error({ ...this.request.context, reason: last.error.message }, 'sequence failed');
    }
    this.request.end(outcome, this.sampled);
    return this.dequeue();
  }

  private dequeue(): number {
    if (!this.queued) return 0;
    this.queued = false;
    return this.resumedTokens + this.request.dequeue();
  }
}

function secondsSince(time: number): number {
  return (performance.now() - time) / 1000;
}
