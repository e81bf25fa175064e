/**
 * The store's operations as Lua scripts, which Redis runs atomically. Every key starts with `PREFIX:v1:`, then:
 *
 *   record:"KEY"      a hash that expires. Field `"LIST"` is a list's length, and `"LIST"0`, `"LIST"1`... its items.
 *   register:"NAME"   a string
 *   deadlines         a sorted set of the record keys, by when they expire
 *   sizes             a hash of each record key's bytes, and their sum in the field `total`
 *   expendable        those of `deadlines` that are evicted first
 *   lost              a sorted set of the listed record keys that were evicted, by when that is forgotten
 *   names             a sorted set of the listed record keys, by their bytes
 *   indexed           a string: the deadline up to which `names` has all of `deadlines`
 *
 * Quoted names are JSON strings. A record is one Redis key, so not even Redis's own eviction can leave part of one.
 * Release 0.1.0 knows only the first four, and may write beside us. A change that it cannot ignore needs a new version.
 */
import { LISTED, LOST } from './store.js';

export const LAYOUT_VERSION = 'v1';

export const SHARED_KEYS = ['deadlines', 'sizes', 'expendable', 'lost', 'names', 'indexed'];

/** KEYS: a record's, then the shared ones. */
const PRELUDE = `
local record, ${SHARED_KEYS.join(', ')} = unpack(KEYS)
local listed = string.sub(deadlines, 1, -#'deadlines' - 1) .. 'record:"${LISTED}'
local time = redis.call('TIME')
local now = time[1] * 1000 + time[2] / 1000

local function isListed(key) return string.sub(key, 1, #listed) == listed end
local function size(key) return tonumber(redis.call('HGET', sizes, key) or 0) end
local function score(set, key) return tonumber(redis.call('ZSCORE', set, key) or 0) end

-- A record that is gone well before its deadline was evicted by Redis itself.
local function isLost(key)
  return score(lost, key) > now or (redis.call('EXISTS', key) == 0 and isListed(key) and score(deadlines, key) > now + 100)
end

-- Redis lets a script go on writing when it is full, if the first write frees memory.
local function remove(key)
  local found = redis.call('UNLINK', key)
  redis.call('HINCRBY', sizes, 'total', 0 - size(key))
  redis.call('HDEL', sizes, key)
  redis.call('ZREM', deadlines, key)
  redis.call('ZREM', expendable, key)
  if score(lost, key) <= now then
    redis.call('ZREM', lost, key)
    redis.call('ZREM', names, key)
  end
  return found
end

-- Finds what release 0.1.0 has written. Returns whether there may be more.
local function catchUp(count)
  local from = redis.call('GET', indexed) or '0'
  local found = redis.call('ZRANGEBYSCORE', deadlines, '(' .. from, '+inf', 'WITHSCORES', 'LIMIT', 0, count)
  if #found == 0 then return false end
  redis.call('DEL', indexed)
  for i = 1, #found, 2 do
    if isListed(found[i]) then redis.call('ZADD', names, 0, found[i]) end
  end
  redis.call('SET', indexed, found[#found])
  return #found == 2 * count
end
`;

/** ARGV: the settings as JSON, then each list's name and item. Returns `appended`, `refused` or `too large`. */
export const APPEND = `${PRELUDE}
local settings = cjson.decode(ARGV[1])
if settings.requires and redis.call('HEXISTS', record, settings.requires) == 0 then return 'refused' end
if settings.unless and redis.call('HEXISTS', record, settings.unless) == 1 then return 'refused' end

-- A record that has expired may still have its size on the books.
local exists, deadline = redis.call('EXISTS', record) == 1, now + settings.ttlMs
local after = (exists and size(record) or settings.keyBytes) + settings.itemBytes
if after > settings.recordBytes then return 'too large' end
redis.call('HINCRBY', sizes, 'total', after - size(record))
redis.call('HSET', sizes, record, after)
if isLost(record) then redis.call('ZADD', lost, deadline, record) end

for i = 2, #ARGV, 2 do
  local index = redis.call('HINCRBY', record, ARGV[i], 1) - 1
  redis.call('HSET', record, ARGV[i] .. index, ARGV[i + 1])
end

redis.call('ZREM', deadlines, record)
local wasExpendable = redis.call('ZREM', expendable, record) == 1 and exists
for _, expired in ipairs(redis.call('ZRANGEBYSCORE', deadlines, 0, now, 'LIMIT', 0, 16)) do remove(expired) end
for _, forgotten in ipairs(redis.call('ZRANGEBYSCORE', lost, 0, now, 'LIMIT', 0, 16)) do
  redis.call('ZREM', lost, forgotten)
  if redis.call('EXISTS', forgotten) == 0 then redis.call('ZREM', names, forgotten) end
end

while size('total') > settings.totalBytes do
  local oldest = redis.call('ZRANGE', expendable, 0, 0)[1] or redis.call('ZRANGE', deadlines, 0, 0)[1]
  if not oldest then break end
  if isListed(oldest) and score(deadlines, oldest) > now then
    redis.call('ZADD', lost, deadline, oldest)
    redis.call('ZADD', names, 0, oldest)
  end
  remove(oldest)
end
redis.call('ZADD', deadlines, deadline, record)
if settings.expendable or (settings.expendable == nil and wasExpendable) then
  redis.call('ZADD', expendable, deadline, record)
end
if isListed(record) then redis.call('ZADD', names, 0, record) end
redis.call('PEXPIRE', record, settings.ttlMs)
catchUp(4)
return 'appended'
`;

/** ARGV: the lists' names. */
export const READ = `${PRELUDE}
local lists = {}
for i, name in ipairs(ARGV) do
  lists[i] = name == '"${LOST}"' and isLost(record) and {''} or {}
  for index = 1, tonumber(redis.call('HGET', record, name) or 0) do
    lists[i][index] = redis.call('HGET', record, name .. (index - 1))
  end
end
return lists
`;

/** The record key is that of the prefix. ARGV: the key to start after, and a count. Nil means: call again. */
export const KEYS = `${PRELUDE}
if catchUp(1000) then return nil end
local prefix = string.sub(record, 1, -2)
local from = string.sub(ARGV[1], 1, #prefix) == prefix and '(' .. ARGV[1] or '[' .. prefix
local keys, stale = redis.call('ZRANGEBYLEX', names, from, '(' .. prefix .. '\\255', 'LIMIT', 0, ARGV[2]), false
for _, key in ipairs(keys) do
  if redis.call('EXISTS', key) == 0 and not isLost(key) then stale = remove(key) end
end
if stale then return nil end
return keys
`;

export const DELETE = `${PRELUDE}
local wasLost = isLost(record)
redis.call('ZREM', lost, record)
return (remove(record) == 1 or wasLost) and 1 or 0
`;

/** ARGV: the new value, then the expected one unless the register is expected to be unset. */
export const SWAP = `
if redis.call('GET', KEYS[1]) ~= (ARGV[2] or false) then return 0 end
-- As in remove, so that the fleet can be controlled while Redis is full.
redis.call('DEL', KEYS[1])
redis.call('SET', KEYS[1], ARGV[1])
return 1
`;
