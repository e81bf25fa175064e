import { type v1, workerService } from '../../../proto/contract.js';
import { Channel } from './channel.js';
import type { Endpoint } from './discovery.js';
import type { PoolSettings } from './options.js';

const WATCH_MS = 100;
/** Keeps a burst of long prompts far below the limit on one message. A byte of an image counts as a token. */
const MAX_BATCH_TOKENS = 1 << 20;

/** Hears what becomes of one attempt. */
export interface AttemptListener {
  accepted(): void;
  started(): void;
  update(update: v1.SequenceUpdate, weightVersion: string): void;
  /** The connection has ended, and the attempt with it. */
  lost(reason: Loss): void;
}

export type Loss = 'crash' | 'hang';

export interface ConnectionListener {
  /** Throws to refuse the worker. */
  check(model: v1.DescribeResponse): void;
  /** The worker has joined, or has sent its status. */
  status(): void;
  ended(problem: string): void;
}

/** The life of one Generate stream. It is never reopened: a worker that comes back gets a new connection. */
export class Connection {
  readonly channel: Channel;
  /** Set from when the worker has passed the check until the connection ends. */
  status: v1.WorkerStatus | undefined;
  private readonly attempts = new Map<number, AttemptListener>();
  private readonly unaccepted = new Set<number>();
  private lastAttempt = 0;
  private otherLoad = 0;
  private batch = { submissions: [] as v1.Submission.$Properties[], cancel: [] as number[] };
  private batchTokens = 0;
  private flushing: NodeJS.Immediate | undefined;
  private reported: v1.WorkerStatus | undefined;
  private checked = false;
  private ended = false;
  private silentMs = 0;
  private readonly watch: NodeJS.Timeout;

  constructor(
    endpoint: Endpoint,
    settings: PoolSettings,
    private readonly listener: ConnectionListener,
  ) {
    this.channel = new Channel(endpoint, settings);
    this.channel.stream
      .on('data', (message: v1.GenerateResponse) => this.receive(message))
      .on('error', (error) => this.end('crash', error.message))
      .on('end', () => this.end('crash', 'the worker closed the stream'));
    // Silence is counted in ticks and not on the clock, so that a stall of our own event loop counts as one tick.
    this.watch = setInterval(() => {
      this.silentMs += WATCH_MS;
      const limit = Math.max(settings.heartbeatTimeout * 1000, 3 * (this.reported?.heartbeatMs ?? 1000));
      if (this.silentMs > limit) this.end('hang', `no heartbeat for ${limit} ms`);
    }, WATCH_MS);
    this.describe().catch((error: Error) => this.end('crash', error.message));
  }

  /** Sequences running or queued: ours as of now, and other gateways' as of the last status. */
  get load(): number {
    return this.otherLoad + this.attempts.size;
  }

  get idle(): boolean {
    return this.attempts.size === 0;
  }

  /** Names an attempt for the next `submit`. */
  open(listener: AttemptListener): number {
    this.lastAttempt = (this.lastAttempt + 1) >>> 0;
    this.attempts.set(this.lastAttempt, listener);
    this.unaccepted.add(this.lastAttempt);
    return this.lastAttempt;
  }

  submit(submission: v1.Submission.$Properties): void {
    this.batch.submissions.push(submission);
    this.batchTokens += submission.promptIds?.length ?? 0;
    for (const { outputIds } of submission.sequences ?? []) this.batchTokens += outputIds?.length ?? 0;
    for (const { url } of submission.images ?? []) this.batchTokens += url?.length ?? 0;
    if (this.batchTokens > MAX_BATCH_TOKENS) this.flush();
    else this.flushing ??= setImmediate(() => this.flush());
  }

  /** Nothing more is heard of the attempt. One that has finished is ignored. */
  cancel(attempt: number): void {
    if (!this.forget(attempt) || this.ended) return;
    this.batch.cancel.push(attempt);
    this.flushing ??= setImmediate(() => this.flush());
  }

  /** Sends what was submitted and cancelled in this turn of the event loop, as one message. */
  flush(): void {
    const { batch } = this;
    clearImmediate(this.flushing);
    this.flushing = undefined;
    this.batch = { submissions: [], cancel: [] };
    this.batchTokens = 0;
    if (!this.ended && batch.submissions.length + batch.cancel.length > 0) this.channel.stream.write(batch);
  }

  end(reason: Loss, problem: string): void {
    if (this.ended) return;
    this.ended = true;
    this.status = undefined;
    clearInterval(this.watch);
    this.channel.close();
    this.listener.ended(problem);
    for (const attempt of this.attempts.values()) attempt.lost(reason);
  }

  /** Asked while the stream is open, so that the answer comes from the process at the stream's other end. */
  private async describe(): Promise<void> {
    const model = await this.channel.call(workerService.describe, {});
    if (this.ended) return;
    this.listener.check(model);
    this.checked = true;
    if (this.reported) this.report(this.reported);
  }

  private receive(message: v1.GenerateResponse): void {
    if (this.ended) return;
    this.silentMs = 0;
    for (const attempt of message.accepted) {
      this.unaccepted.delete(attempt);
      this.attempts.get(attempt)?.accepted();
    }
    for (const attempt of message.started) this.attempts.get(attempt)?.started();
    for (const update of message.updates) {
      const listener = this.attempts.get(update.attempt);
      if (update.finishReason) this.forget(update.attempt);
      listener?.update(update, message.weightVersion);
    }
    // After the updates, since a status can move sequences away.
    if (message.status) this.report(message.status);
  }

  private report(status: v1.WorkerStatus): void {
    this.reported = status;
    this.otherLoad = Math.max(0, status.running + status.queued - (this.attempts.size - this.unaccepted.size));
    if (!this.checked) return;
    this.status = status;
    this.listener.status();
  }

  private forget(attempt: number): boolean {
    this.unaccepted.delete(attempt);
    return this.attempts.delete(attempt);
  }
}
