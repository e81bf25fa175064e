import { once } from 'node:events';
import { Redis, type RedisOptions } from 'ioredis';
import type { Logger } from 'pino';
import { ApiError } from '../../ground/errors.js';
import { itemBytes, keyBytes, recordTooLarge, type StoreLimits } from './limits.js';
import { APPEND, DELETE, KEYS, LAYOUT_VERSION, READ, SHARED_KEYS, SWAP } from './redis-scripts.js';
import type { AppendOptions, Store } from './store.js';

export interface RedisStoreSettings {
  /** Where Redis is and how to log in. */
  address: RedisOptions;
  prefix: string;
  /** How long Redis may stay silent before it counts as down. */
  timeoutMs: number;
  limits: StoreLimits;
}

/** JSON ends a name unambiguously, and keeps apart the lone surrogates that UTF-8 would merge. */
const quote = (name: string) => JSON.stringify(name);

/** The store that gateways share. It connects in the background, and reconnects for as long as it is open. */
export class RedisStore implements Store {
  private readonly redis: Redis;
  /** Calls wait for this, so that one made right after start-up does not find a healthy Redis unconnected. */
  private readonly firstAttempt: Promise<unknown>;
  private lastProblem?: string;

  constructor(
    private readonly settings: RedisStoreSettings,
    private readonly logger: Pick<Logger, 'info' | 'warn'>,
  ) {
    const { address, timeoutMs } = settings;
    this.redis = new Redis({
      ...address,
      protocol: 2,
      replyMapping: 'legacy',
      // A command is sent now or never, and never again: its first copy may have been applied.
      enableOfflineQueue: false,
      maxRetriesPerRequest: 0,
      autoResendUnfulfilledCommands: false,
      // Silence closes the connection, so only the calls that meet a freeze wait for it.
      socketTimeout: timeoutMs,
      connectTimeout: timeoutMs,
      sentinelCommandTimeout: timeoutMs,
      disconnectTimeout: 0,
      retryStrategy: (attempt) => Math.min(attempt * 50, 500),
      failoverDetector: true,
      // The master has become a replica.
      reconnectOnError: (error) => error.message.includes('READONLY'),
    });
    this.redis.on('error', (error) => this.report(error));
    this.redis.on('ready', () => {
      this.lastProblem = undefined;
      logger.info('redis connected');
    });
    this.firstAttempt = Promise.allSettled([once(this.redis, 'ready', { signal: AbortSignal.timeout(timeoutMs) })]);
  }

  async append(key: string, items: Map<string, string>, options: AppendOptions = {}) {
    const { limits } = this.settings;
    const { requires, unless, expendable } = options;
    const settings = {
      ...limits,
      expendable,
      requires: requires === undefined ? undefined : quote(requires),
      unless: unless === undefined ? undefined : quote(unless),
      keyBytes: keyBytes(key),
      itemBytes: itemBytes(items),
    };
    if (settings.itemBytes > limits.recordBytes) throw recordTooLarge(limits);
    const pairs = [...items].flatMap(([list, item]) => [quote(list), item]);
    const outcome = await this.run(APPEND, this.recordKeys(key), [JSON.stringify(settings), ...pairs]);
    if (outcome === 'too large') throw recordTooLarge(limits);
    return outcome === 'appended';
  }

  async read(key: string, lists: string[]) {
    return (await this.run(READ, this.recordKeys(key), lists.map(quote))) as string[][];
  }

  async keys(prefix: string, after: string | undefined, limit: number) {
    const start = this.redisKey('record:');
    const args = [after === undefined ? '' : start + quote(after), `${limit}`];
    for (;;) {
      const keys = (await this.run(KEYS, this.recordKeys(prefix), args)) as string[] | null;
      if (keys) return keys.map((key): string => JSON.parse(key.slice(start.length)));
    }
  }

  async delete(key: string) {
    return (await this.run(DELETE, this.recordKeys(key), [])) === 1;
  }

  async getRegister(name: string) {
    return (await this.send(() => this.redis.get(this.registerKey(name)))) ?? undefined;
  }

  async swapRegister(name: string, expected: string | undefined, value: string) {
    return (await this.run(SWAP, [this.registerKey(name)], expected === undefined ? [value] : [value, expected])) === 1;
  }

  async close() {
    this.redis.disconnect();
  }

  private redisKey(name: string): string {
    return `${this.settings.prefix}:${LAYOUT_VERSION}:${name}`;
  }

  private recordKeys(key: string): string[] {
    return [`record:${quote(key)}`, ...SHARED_KEYS].map((name) => this.redisKey(name));
  }

  private registerKey(name: string): string {
    return this.redisKey(`register:${quote(name)}`);
  }

  private run(script: string, keys: string[], args: string[]): Promise<unknown> {
    return this.send(() => this.redis.call('eval', [script, keys.length, ...keys, ...args]));
  }

  private async send<Reply>(command: () => Promise<Reply>): Promise<Reply> {
    await this.firstAttempt;
    try {
      return await command();
    } catch (error) {
      if (this.redis.status === 'ready') this.report(error as Error);
      throw new ApiError('unavailable', 'The store (Redis) is unavailable. Try again.', null, 'store_unavailable');
    }
  }

  /** Logs a problem once, and only its message: the error itself holds the command, with passwords and users' text. */
  private report(error: NodeJS.ErrnoException): void {
    const problem = error.message || error.code;
    if (problem !== this.lastProblem) this.logger.warn({ problem }, 'redis unavailable');
    this.lastProblem = problem;
  }
}
