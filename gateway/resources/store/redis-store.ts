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

const unavailable = (problem: string) =>
  new ApiError('unavailable', `The store (Redis) ${problem}.`, null, 'store_unavailable');

/** Silence is counted in this many ticks and not on the clock, so that a stall of our own event loop is one tick. */
const TICKS = 10;

/** The store that gateways share. It connects in the background, and reconnects for as long as it is open. */
export class RedisStore implements Store {
  private readonly redis: Redis;
  /** Calls wait for this, so that one made right after start-up does not find a healthy Redis unconnected. */
  private readonly firstAttempt: Promise<unknown>;
  private attempted = () => {};
  private readonly watch: NodeJS.Timeout;
  private lastProblem?: string;
  /** Redis has refused the database's number, and has left this connection in database 0. */
  private misplaced = false;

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
      connectTimeout: timeoutMs,
      sentinelCommandTimeout: timeoutMs,
      disconnectTimeout: 0,
      retryStrategy: (attempt) => Math.min(attempt * 50, 500),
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
    this.watch = this.watchSilence();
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
    clearInterval(this.watch);
    this.attempted();
    this.redis.disconnect();
  }

  /** Closes a connection that owes a reply and stays silent, so that only the calls that meet a freeze wait for it. */
  private watchSilence(): NodeJS.Timeout {
    const { timeoutMs } = this.settings;
    let [heard, ticks, silentTicks] = [0, 0, 0];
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
      throw unavailable('is full. Delete sessions, or set its maxmemory above --store-total-mib');
    }
  }

  /** Logs a problem once, and only its message: the error itself holds the command, with passwords and users' text. */
  private report(error: NodeJS.ErrnoException): void {
    const problem = error.message || error.code;
    if (problem !== this.lastProblem) this.logger.warn({ problem }, 'redis unavailable');
    this.lastProblem = problem;
  }
}
