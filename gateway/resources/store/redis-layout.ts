/**
 * What the store keeps in Redis. Every key starts with `PREFIX:v1:`, then:
 *
 *   layout            a string: the version of what follows. Layout 1 had no such key.
 *   record:"KEY"      a hash that expires. Field `"LIST"` is a list's length, and `"LIST"0`, `"LIST"1`... its items.
 *                     `owned` is such a list of record keys, `born` the count of writes when the record began, and
 *                     `lost` is set if the record began again after it was lost, or misses a write.
 *                     `created` and `updated` are times. `holder` has or had a lease on it, until the time `leased`.
 *   register:"NAME"   a string
 *   deadlines         a sorted set of the record keys, by when they expire
 *   sizes             a hash of each record key's bytes, and their sum in the field `total`
 *   exported          those of `deadlines` that are evicted first
 *   unlisted          those that are evicted next
 *   lost              a sorted set of the listed record keys whose records are gone, by when that is forgotten
 *   names             a sorted set of the listed record keys, by their bytes
 *   changes           a list of the listed record keys that changed last. `changed` in `history` counts them all.
 *   history           a hash: see redis-history.ts
 *
 * Quoted names are JSON strings. A record is one Redis key, so not even Redis's own eviction can leave part of one.
 */
import { KEPT_CHANGES, LISTED } from './store.js';

export const LAYOUT = 2;

const SHARED_KEYS = ['layout', 'deadlines', 'sizes', 'exported', 'unlisted', 'lost', 'names', 'changes', 'history'];

/** JSON ends a name unambiguously, and keeps apart the lone surrogates that UTF-8 would merge. */
export const quote = (name: string) => JSON.stringify(name);

/** The names of one pool's keys. */
export class RedisKeys {
  private readonly start: string;
  /** Every script's first KEYS. */
  readonly shared: string[];

  constructor(prefix: string) {
    this.start = `${prefix}:v1:`;
    this.shared = SHARED_KEYS.map((name) => this.start + name);
  }

  record(key: string): string {
    return `${this.start}record:${quote(key)}`;
  }

  keyOf(record: string): string {
    return JSON.parse(record.slice(`${this.start}record:`.length));
  }

  register(name: string): string {
    return `${this.start}register:${quote(name)}`;
  }

  /** All of a server's databases share its channels. */
  channel(database = 0): string {
    return `${this.start}writes:${database}`;
  }
}

/** Begins every script but a register's. KEYS: the shared ones, then perhaps a record's. ARGV[1]: `given`, as JSON. */
export const PRELUDE = `
local ${SHARED_KEYS.join(', ')}, record = unpack(KEYS)
local given = cjson.decode(ARGV[1])
local start = string.sub(layout, 1, -#'layout' - 1)
local listed = start .. 'record:"${LISTED}'
local time = redis.call('TIME')
local now = time[1] * 1000 + time[2] / 1000

local function isListed(key) return string.sub(key, 1, #listed) == listed end

local function noteChange(key)
  if not isListed(key) then return end
  redis.call('HINCRBY', history, 'changed', 1)
  if redis.call('RPUSH', changes, key) > ${KEPT_CHANGES} then redis.call('LTRIM', changes, ${KEPT_CHANGES / 10}, -1) end
end

-- Redis lets a script go on writing when it is full, if its first write is one that frees memory.
local function passMaxmemory() redis.call('DEL', start) end
`;

/**
 * Brings layout 1 to layout 2, a batch of records for each call, and returns the layout that it has reached. No gateway
 * writes a record before it has seen the last call's answer, so the ranks stand still.
 */
export const MIGRATE = `${PRELUDE}
local reached = redis.call('GET', layout)
if reached then return tonumber(reached) end
passMaxmemory()
local done = tonumber(redis.call('HGET', history, 'migrated') or 0)
local batch = redis.call('ZRANGE', deadlines, done, done + 999, 'WITHSCORES')
for i = 1, #batch, 2 do
  if isListed(batch[i]) then redis.call('ZADD', names, 0, batch[i])
  else redis.call('ZADD', unlisted, batch[i + 1], batch[i]) end
end
if #batch > 0 then
  redis.call('HSET', history, 'migrated', done + #batch / 2)
  return 1
end
redis.call('HDEL', history, 'migrated')
redis.call('UNLINK', start .. 'indexed', start .. 'expendable')
redis.call('SET', layout, ${LAYOUT})
return ${LAYOUT}
`;
