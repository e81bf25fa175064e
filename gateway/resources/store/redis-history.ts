/**
 * Finds out what Redis has lost when it comes back from an older snapshot, empty, or as another server.
 *
 * Redis's life is a row of epochs: a gateway that finds another server process, or fewer writes than it knows of, ends
 * one and begins the next. Writes to listed records are numbered and announced, so every gateway is a witness of all of
 * them, and names those that Redis no longer has. The other records are whole only if that can be shown, by a witness
 * that has heard everything or by Redis's own log. If not, every record from before the new epoch is lost.
 *
 * The hash `history` has:
 *
 *   run, log       the server process, and its append-only file: `synced` on each write, `kept`, or `none`
 *   epoch, count   this epoch's ID, and the number of the last write. The numbers go on across epochs.
 *   previous       the epoch before
 *   end:EPOCH      the last write that was kept of an earlier epoch
 *   verdict        on the previous epoch: `witnessed`, `presumed` whole, `lost`, or `open` until the time `until`
 *   lostThrough    records born by this count are lost, and `lostAt` is when that was decided
 *   sealed         the count at which the last gateway left, if none has come since
 */
import { randomUUID } from 'node:crypto';
import { setTimeout as delay } from 'node:timers/promises';
import type { Redis } from 'ioredis';
import type { Logger } from 'pino';
import { type RedisConnection, unavailable } from './redis-connection.js';
import { LAYOUT, MIGRATE, PRELUDE, type RedisKeys } from './redis-layout.js';
import { type Testimony, Witness } from './witness.js';

/** How long records stay out of reach for the witnesses to come, and how often a gateway asks meanwhile. */
const HEARING_MS = { length: 2000, interval: 50 };
const TESTIMONY_BATCH = 1000;
/** How long a gateway that shuts down waits for its seal. */
const SEAL_MS = 500;

const HISTORY = `${PRELUDE}
passMaxmemory()
local function get(field) return redis.call('HGET', history, field) end
local function set(...) redis.call('HSET', history, ...) end
local function condemn()
  set('verdict', 'lost', 'lostAt', now, 'lostThrough', get('end:' .. get('previous')))
end
`;

/** `given` has the gateway's `epoch` and `count`, a `fresh` ID, and `synced`, `sentinel`. Returns the whole hash. */
const JOIN = `${HISTORY}
local function info(section, field) return string.match(redis.call('INFO', section), field .. ':(%w+)') end
local run, log = info('server', 'run_id'), 'none'
-- A replica's file has only what reached it.
local promoted = given.sentinel or string.find(info('replication', 'master_replid2'), '[^0]')
if info('persistence', 'aof_enabled') == '1' and not promoted then log = given.synced and 'synced' or 'kept' end

local epoch, count = get('epoch'), tonumber(get('count') or 0)
local behind = given.epoch ~= '' and (not epoch or (epoch == given.epoch and count < given.count))
if behind or run ~= get('run') then
  local previous = epoch or given.epoch
  local logged = log ~= 'none' and (get('log') == 'synced' or (get('log') == 'kept' and get('sealed') == get('count')))
  if get('verdict') == 'open' then condemn() end
  -- What is born from now on has a higher count than all that came before.
  local first = previous == '' and redis.call('EXISTS', deadlines) == 0
  set('epoch', given.fresh, 'count', first and 0 or count + 1, 'previous', previous, 'end:' .. previous, count)
  set('verdict', not behind and (logged or not epoch) and 'presumed' or 'open', 'until', now + ${HEARING_MS.length})
end
if get('verdict') == 'open' and now > tonumber(get('until')) then condemn() end
set('run', run, 'log', log, 'sealed', '')
return redis.call('HGETALL', history)
`;

/**
 * `given` has `ttlMs`. The kind and the record of each missing write follow in ARGV. With the last batch it has the
 * Testimony's `epoch` and `complete`, whether anything is `missing`, and the epoch that the gateway has `joined`.
 */
const TESTIFY = `${HISTORY}
for i = 2, #ARGV, 2 do
  local key = ARGV[i + 1]
  noteChange(key)
  if redis.call('EXISTS', key) == 1 then redis.call('HSET', key, 'lost', 1)
  elseif ARGV[i] == 'write' then
    redis.call('ZADD', lost, now + given.ttlMs, key)
    redis.call('ZADD', names, 0, key)
  end
end
if given.joined ~= get('epoch') then return end
local verdict = get('verdict')
if given.complete and given.epoch == get('previous') then
  if verdict ~= 'lost' then set('verdict', 'witnessed') end
elseif given.missing and verdict == 'presumed' then condemn() end
`;

/** `given` has the `channel`, to which the gateway no longer listens. */
const SEAL = `${HISTORY}
if get('epoch') and redis.call('PUBSUB', 'NUMSUB', given.channel)[2] == 0 then set('sealed', get('count')) end
`;

/** A gateway's part in the history. It joins on every new connection, before it touches a record. */
export class RedisHistory {
  readonly witness = new Witness();
  readonly channel: string;
  private joined: Promise<void> | undefined;
  /** One join at a time, since each replaces the listener. */
  private lastJoin: Promise<unknown> = Promise.resolve();
  private listener: Redis | undefined;
  /** What Redis has yet to be told. */
  private testimonies: Testimony[] = [];
  private closed = false;

  constructor(
    private readonly connection: RedisConnection,
    private readonly keys: RedisKeys,
    private readonly settings: { ttlMs: number; timeoutMs: number },
    private readonly logger: Pick<Logger, 'warn'>,
  ) {
    this.channel = keys.channel(connection.redis.options.db);
    connection.redis.on('close', () => {
      this.joined = undefined;
    });
    connection.redis.on('ready', () => void this.ready());
  }

  /** Resolves once records may be read and written. */
  ready(): Promise<void> {
    if (this.joined) return this.joined;
    const joined = this.lastJoin.then(() => this.join());
    this.joined = joined;
    this.lastJoin = joined.catch(() => {
      if (this.joined === joined) this.joined = undefined;
    });
    return joined;
  }

  rejoin(): void {
    this.joined = undefined;
    void this.ready();
  }

  /** With an append-only file, the last gateway's seal shows that nothing came after it. */
  async close(): Promise<void> {
    this.closed = true;
    const { listener } = this;
    const seal = listener?.unsubscribe().then(() => this.run(SEAL, { channel: this.channel }));
    await Promise.race([seal?.catch(() => {}), delay(SEAL_MS, undefined, { ref: false })]);
    listener?.disconnect();
  }

  private async join(): Promise<void> {
    const { witness } = this;
    const { redis } = this.connection;
    await this.migrate();
    // Managed servers often have no CONFIG.
    const fsync = await redis.config('GET', 'appendfsync').catch(() => []);
    const server = { synced: (fsync as string[])[1] === 'always', sentinel: Boolean(redis.options.sentinels) };
    const earlier = this.listener;
    this.listener = undefined;
    const listening = await this.listen();
    // Whatever comes of this, all that was sent before it has been heard.
    await earlier?.ping().catch(() => {});
    earlier?.disconnect();
    for (let waited = false; ; ) {
      const given = { ...server, epoch: witness.epoch, count: witness.count, fresh: randomUUID() };
      const history = toMap((await this.run(JOIN, given)) as string[]);
      const epoch = history.get('epoch') as string;
      const count = Number(history.get('count'));
      if (epoch !== witness.epoch) {
        this.testimonies.push(witness.testify(epoch, count, endsOf(history)));
        continue;
      }
      witness.catchUp(count, listening);
      if (this.testimonies.length > 0) await this.testify();
      else if (history.get('verdict') === 'open') {
        waited = true;
        await delay(HEARING_MS.interval);
      } else {
        if (waited && history.get('verdict') === 'lost')
          this.logger.warn('redis may have lost writes: all earlier sessions are lost');
        return;
      }
    }
  }

  private async migrate(): Promise<void> {
    let layout = 0;
    while (layout < LAYOUT) layout = (await this.run(MIGRATE, {})) as number;
    if (layout > LAYOUT) throw unavailable(`has layout ${layout}, from a newer release than this gateway's`);
  }

  /** Subscribes on a connection of its own, and returns whether Redis allows it. */
  private async listen(): Promise<boolean> {
    const listener = this.connection.redis.duplicate({
      lazyConnect: true,
      retryStrategy: null,
      sentinelRetryStrategy: () => null,
      failoverDetector: false,
      commandTimeout: this.settings.timeoutMs,
    });
    listener.on('error', () => {}).on('message', (_channel, message) => this.witness.hear(message));
    try {
      await listener.connect();
      await listener.subscribe(this.channel);
      if (!this.closed) {
        this.listener = listener.on('end', () => this.listener === listener && !this.closed && this.rejoin());
        return true;
      }
    } catch (error) {
      this.logger.warn(
        { problem: (error as Error).message },
        'redis subscription failed: a restart may lose all sessions',
      );
    }
    listener.disconnect();
    return false;
  }

  private async testify(): Promise<void> {
    const { ttlMs } = this.settings;
    const missing = this.testimonies.flatMap((testimony) => testimony.missing);
    for (let start = 0; start < missing.length; start += TESTIMONY_BATCH) {
      const batch = missing.slice(start, start + TESTIMONY_BATCH).flatMap(({ kind, record }) => [kind, record]);
      await this.run(TESTIFY, { ttlMs }, batch);
    }
    const { epoch, complete } = this.testimonies.at(-1) as Testimony;
    await this.run(TESTIFY, { epoch, complete, missing: missing.length > 0, joined: this.witness.epoch });
    if (missing.length > 0) this.logger.warn({ sessions: missing.length }, 'redis has lost writes');
    this.testimonies = [];
  }

  private run(script: string, given: object, args: string[] = []): Promise<unknown> {
    return this.connection.run(script, this.keys.shared, [JSON.stringify(given), ...args]);
  }
}

function toMap(pairs: string[]): Map<string, string> {
  return new Map(pairs.flatMap((field, at) => (at % 2 === 0 ? [[field, pairs[at + 1] as string]] : [])));
}

function endsOf(history: Map<string, string>): Map<string, number> {
  const ends = [...history].filter(([field]) => field.startsWith('end:'));
  return new Map(ends.map(([field, count]) => [field.slice('end:'.length), Number(count)]));
}
