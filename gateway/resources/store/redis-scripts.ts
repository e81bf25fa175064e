/**
 * The store's operations as Lua scripts, which Redis runs atomically. Every key starts with `PREFIX:v1:`, then:
 *
 *   record:"KEY"      a hash that expires. Field `"LIST"` is a list's length, and `"LIST"0`, `"LIST"1`... its items.
 *   register:"NAME"   a string
 *   deadlines         a sorted set of the record keys, by when they expire
 *   sizes             a hash of each record key's bytes, and their sum in the field `total`
 *
 * Quoted names are JSON strings. A record is one Redis key, so not even Redis's own eviction can leave part of one.
 * A change to this layout needs a new version.
 */
export const LAYOUT_VERSION = 'v1';

const RECORD_PRELUDE = `
local record, deadlines, sizes = KEYS[1], KEYS[2], KEYS[3]

local function size(key)
  return tonumber(redis.call('HGET', sizes, key) or 0)
end

local function remove(key)
  redis.call('HINCRBY', sizes, 'total', 0 - size(key))
  redis.call('HDEL', sizes, key)
  redis.call('ZREM', deadlines, key)
  return redis.call('UNLINK', key)
end
`;

/** ARGV: the settings as JSON, then each list's name and item. Returns `appended`, `refused` or `too large`. */
export const APPEND = `${RECORD_PRELUDE}
local settings = cjson.decode(ARGV[1])
if settings.requires and redis.call('HEXISTS', record, settings.requires) == 0 then return 'refused' end
if settings.unless and redis.call('HEXISTS', record, settings.unless) == 1 then return 'refused' end

-- A record that has expired may still have its size on the books.
local before = redis.call('EXISTS', record) == 1 and size(record) or settings.keyBytes
local after = before + settings.itemBytes
if after > settings.recordBytes then return 'too large' end
redis.call('HINCRBY', sizes, 'total', after - size(record))
redis.call('HSET', sizes, record, after)

for i = 2, #ARGV, 2 do
  local index = redis.call('HINCRBY', record, ARGV[i], 1) - 1
  redis.call('HSET', record, ARGV[i] .. index, ARGV[i + 1])
end

local time = redis.call('TIME')
local now = time[1] * 1000 + time[2] / 1000
for _, expired in ipairs(redis.call('ZRANGEBYSCORE', deadlines, 0, now, 'LIMIT', 0, 16)) do
  if expired ~= record then remove(expired) end
end

redis.call('ZREM', deadlines, record)
while size('total') > settings.totalBytes do
  local oldest = redis.call('ZRANGE', deadlines, 0, 0)[1]
  if not oldest then break end
  remove(oldest)
end
redis.call('ZADD', deadlines, now + settings.ttlMs, record)
redis.call('PEXPIRE', record, settings.ttlMs)
return 'appended'
`;

/** ARGV: the lists' names. */
export const READ = `
local lists = {}
for i, name in ipairs(ARGV) do
  lists[i] = {}
  for index = 1, tonumber(redis.call('HGET', KEYS[1], name) or 0) do
    lists[i][index] = redis.call('HGET', KEYS[1], name .. (index - 1))
  end
end
return lists
`;

export const DELETE = `${RECORD_PRELUDE}
return remove(record)
`;

/** ARGV: the new value, then the expected one unless the register is expected to be unset. */
export const SWAP = `
if redis.call('GET', KEYS[1]) ~= (ARGV[2] or false) then return 0 end
redis.call('SET', KEYS[1], ARGV[1])
return 1
`;
