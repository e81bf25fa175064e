import { Redis, type RedisOptions } from 'ioredis';
import type { Logger } from 'pino';
import { ApiError } from '../../ground/errors.js';

export const unavailable = (problem: string) =>
  new ApiError('unavailable', `The store (Redis) ${problem}.`, null, 'store_unavailable');

/** Silence is counted in this many ticks and not on the clock, so that a stall of our own event loop is one tick. */
const TICKS = 10;

/** Connects in the background, and reconnects for as long as it is open. */
export class RedisConnection {
  readonly redis: Redis;
  /** Calls wait for this, so that one made right after start-up does not find a healthy Redis unconnected. */
  private readonly firstAttempt: Promise<unknown>;
  private attempted = () => {};
  private readonly watch: NodeJS.Timeout;
  private lastProblem?: string;
  /** Redis has refused the database's number, and has left this connection in database 0. */
  private misplaced = false;

  constructor(
    address: RedisOptions,
    /** How long Redis may stay silent before it counts as down. */
    timeoutMs: number,
    private readonly logger: Pick<Logger, 'info' | 'warn'>,
  ) {
    this.redis = new Redis({
      ...address,
      protocol: 2,
      replyMapping: 'legacy',
      // A command is sent now or never, and never again: its first copy may have been applied.
      enableOfflineQueue: false,
      maxRetriesPerRequest: 0,
      autoResendUnfulfilledCommands: false,
      connectTimeout: timeoutMs,
      sentinelCommandTimeout: timeoutMs,
      disconnectTimeout: 0,
      retryStrategy: (attempt) => Math.min(attempt * 50, 250),
      failoverDetector: true,
      // The master has become a replica.
      reconnectOnError: (error) => error.message.includes('READONLY'),
    });
    this.redis.on('connect', () => {
      this.misplaced = false;
    });
    this.redis.on('error', (error: Error & { command?: { name: string } }) => {
      // A failed login fails SELECT too, and is reported as what it is.
      this.misplaced ||= error.command?.name === 'select' && !error.message.startsWith('NOAUTH');
      this.report(error);
    });
    this.redis.on('ready', () => {
      if (this.misplaced) return;
      this.lastProblem = undefined;
      logger.info('redis connected');
    });
    this.firstAttempt = new Promise<void>((resolve) => {
      this.attempted = resolve;
    });
    this.redis.once('ready', this.attempted).once('error', this.attempted);
    this.watch = this.watchSilence(timeoutMs);
  }

  run(script: string, keys: string[], args: string[]): Promise<unknown> {
    return this.send(() => this.redis.call('eval', [script, keys.length, ...keys, ...args]));
  }

  close(): void {
    clearInterval(this.watch);
    this.attempted();
    this.redis.disconnect();
  }

  /** Turns any failure into an ApiError. */
  async send<Reply>(command: () => Promise<Reply>): Promise<Reply> {
    await this.firstAttempt;
    if (this.misplaced) {
      // Only a new connection asks again.
      if (this.redis.status === 'ready') this.redis.disconnect(true);
      throw unavailable('refuses the database number in --redis');
    }
    try {
      return await command();
    } catch (error) {
      if (this.redis.status === 'ready') this.report(error as Error);
      if (!/\bOOM command not allowed/.test((error as Error).message)) throw unavailable('is unavailable. Try again');
      const message = 'The store (Redis) is full. Delete sessions, or set its maxmemory above --store-total-mib.';
      throw new ApiError('storeFull', message, null, 'store_full');
    }
  }

  /** Closes a connection that owes a reply and stays silent, so that only the calls that meet a freeze wait for it. */
  private watchSilence(timeoutMs: number): NodeJS.Timeout {
    let heard = 0;
    let ticks = 0;
    let silentTicks = 0;
    return setInterval(() => {
      if (++ticks === TICKS) this.attempted();
      const { stream, commandQueue } = this.redis;
      silentTicks = commandQueue.length > 0 && stream.bytesRead === heard ? silentTicks + 1 : 0;
      heard = stream?.bytesRead;
      if (silentTicks < TICKS) return;
      silentTicks = 0;
      stream.destroy(new Error(`No reply for ${timeoutMs} ms`));
    }, timeoutMs / TICKS);
  }

  /** Logs a problem once, and only its message: the error itself holds the command, with passwords and users' text. */
  private report(error: NodeJS.ErrnoException): void {
    const problem = error.message || error.code;
    if (problem !== this.lastProblem) this.logger.warn({ problem }, 'redis unavailable');
    this.lastProblem = problem;
  }
}
