// The store's operations on the keys of redis-layout.ts, as Lua scripts, which Redis runs atomically.
import { LOST_KEYS, OPENING_SHARE } from './limits.js';
import { PRELUDE } from './redis-layout.js';

/** What a script answers, having done nothing, to a gateway that must first join Redis's history again. */
export const REJOIN = 'rejoin';

/** For this long after Redis has lost writes that nobody can name, a session that is not there may be among them. */
const SUSPICION_MS = 600_000;

/** `given` has the limits, the gateway's `epoch`, the `count` of writes that it knows of, and the `channel`. */
export const RECORDS = `${PRELUDE}
local epoch, count, verdict, lostThrough, lostAt =
  unpack(redis.call('HMGET', history, 'epoch', 'count', 'verdict', 'lostThrough', 'lostAt'))
if epoch ~= given.epoch or tonumber(count) < given.count or verdict == 'open' then return '${REJOIN}' end

local function size(key) return tonumber(redis.call('HGET', sizes, key) or 0) end
local function score(set, key) return tonumber(redis.call('ZSCORE', set, key) or 0) end
local function exists(key) return redis.call('EXISTS', key) == 1 end

local function isLost(key)
  if not isListed(key) then return false end
  if score(lost, key) > now then return true end
  -- A record that is on the books but gone has expired, or was evicted by Redis itself.
  if not exists(key) then return score(deadlines, key) + given.ttlMs > now end
  local flag, born = unpack(redis.call('HMGET', key, 'lost', 'born'))
  return flag ~= false or tonumber(born or 0) <= tonumber(lostThrough or -1)
end

local function remove(key)
  for index = 1, tonumber(redis.call('HGET', key, 'owned') or 0) do
    remove(redis.call('HGET', key, 'owned' .. (index - 1)))
  end
  local found = redis.call('UNLINK', key)
  redis.call('HINCRBY', sizes, 'total', 0 - size(key))
  redis.call('HDEL', sizes, key)
  for _, set in ipairs({deadlines, exported, unlisted, lost, names}) do redis.call('ZREM', set, key) end
  noteChange(key)
  return found
end

local function lose(key, at)
  remove(key)
  if not isListed(key) or at + given.ttlMs <= now then return end
  redis.call('ZADD', lost, at + given.ttlMs, key)
  redis.call('ZADD', names, 0, key)
end

-- Tells the witnesses. A user without the right to publish has none.
local function announce(kind, key)
  count = redis.call('HINCRBY', history, 'count', 1)
  redis.pcall('PUBLISH', given.channel, table.concat({epoch, string.format('%d', count), kind, key}, ' '))
  return count
end

local function expired(limit) return redis.call('ZRANGEBYSCORE', deadlines, 0, now, 'LIMIT', 0, limit) end

-- Whether it is lost, its size, its stamp, its first and last write, and how much longer it is leased.
local function facts(key)
  if not exists(key) then return {isLost(key) and 1 or 0, 0, false, false, false, 0} end
  local stamp = redis.call('ZSCORE', deadlines, key)
  local created, updated, leased = unpack(redis.call('HMGET', key, 'created', 'updated', 'leased'))
  updated = updated or string.format('%d', math.min(now, (stamp or now) - given.ttlMs))
  return {isLost(key) and 1 or 0, size(key), stamp, created, updated, math.ceil(math.max(0, (leased or 0) - now))}
end

local function nextToEvict()
  for _, set in ipairs({exported, unlisted}) do
    for _, key in ipairs(redis.call('ZRANGE', set, 0, 2)) do
      if key ~= record and key ~= given.owner then return key end
    end
  end
end
`;

/**
 * `given` also has the AppendOptions, `keyBytes` and `itemBytes`. Each list's name, what its name counts and its item
 * follow in ARGV. Returns `refused`, `lost`, `too large` or `full`, or else the write's number, which is 0 for a note.
 */
export const APPEND = `${RECORDS}
local found, wasLost = exists(record), isLost(record)
local suspect = given.follows and not found and now < tonumber(lostAt or 0) + ${SUSPICION_MS}
if suspect and not wasLost then
  lose(record, now)
  wasLost = true
end
if wasLost and given.intact then return 'lost' end
if given.requires and redis.call('HEXISTS', record, given.requires) == 0 then return 'refused' end
if given.unless and redis.call('HEXISTS', record, given.unless) == 1 then return 'refused' end
if given.owner and not exists(given.owner) then return 'refused' end

local before = found and size(record) or 0
local added = given.itemBytes + (found and 0 or given.keyBytes)
for i = 2, given.replace and #ARGV or 0, 3 do
  if redis.call('HEXISTS', record, ARGV[i]) == 1 then
    added = added - ARGV[i + 1] - redis.call('HSTRLEN', record, ARGV[i] .. 0)
  end
end
local begun = found or wasLost or given.owner
local admitted = begun and given.admitted
if not admitted and not given.replace and before + added > given.recordBytes then return 'too large' end
if admitted then passMaxmemory() end

if not found and score(deadlines, record) > 0 then lose(record, wasLost and now or 0) end
for _, key in ipairs(expired(16)) do
  if key ~= record and key ~= given.owner then lose(key, score(deadlines, key)) end
end
for _, key in ipairs(redis.call('ZRANGE', lost, 0, 15)) do
  if score(lost, key) > now and redis.call('ZCARD', lost) <= ${LOST_KEYS} then break end
  redis.call('ZREM', lost, key)
  if not exists(key) then redis.call('ZREM', names, key) end
  noteChange(key)
end

while size('total') + added > given.totalBytes * (begun and 1 or ${OPENING_SHARE}) do
  local key = expired(1)[1]
  if not key or key == record or key == given.owner then key = nextToEvict() end
  if key then lose(key, math.min(now, score(deadlines, key)))
  elseif admitted then break
  else return 'full' end
end

local deadline = now + given.ttlMs
redis.call('HINCRBY', sizes, 'total', added)
redis.call('HSET', sizes, record, before + added)
if not found then redis.call('HSET', record, 'born', count, 'created', now) end
redis.call('HSET', record, 'updated', now)
noteChange(record)
if wasLost then redis.call('HSET', record, 'lost', 1) end
local function push(key, list, item) redis.call('HSET', key, list .. (redis.call('HINCRBY', key, list, 1) - 1), item) end
for i = 2, #ARGV, 3 do
  if given.replace then redis.call('HSET', record, ARGV[i], 1, ARGV[i] .. 0, ARGV[i + 2])
  else push(record, ARGV[i], ARGV[i + 2]) end
end
redis.call('PEXPIRE', record, given.ttlMs)
redis.call('ZADD', deadlines, deadline, record)

if given.owner then push(given.owner, 'owned', record)
elseif not isListed(record) then redis.call('ZADD', unlisted, deadline, record)
else
  redis.call('ZADD', names, 0, record)
  redis.call('ZREM', exported, record)
  redis.call('ZREM', lost, record)
  if not given.note then return announce('write', record) end
end
return 0
`;

/** `given` also has `bytes`. Returns `too large`, `full` or `room`. */
export const CHECK_ROOM = `${RECORDS}
local found = exists(record)
if (found and size(record) or 0) + given.bytes > given.recordBytes then return 'too large' end
local over = size('total') > given.totalBytes * (found and 1 or ${OPENING_SHARE})
return over and not expired(1)[1] and not nextToEvict() and 'full' or 'room'
`;

/** The lists' names follow in ARGV. Returns the lists, and the record's facts. */
export const INSPECT = `${RECORDS}
local lists = {}
for i = 2, #ARGV do
  local items = {}
  for index = 1, tonumber(redis.call('HGET', record, ARGV[i]) or 0) do
    items[index] = redis.call('HGET', record, ARGV[i] .. (index - 1))
  end
  lists[i - 1] = items
end
return {lists, facts(record)}
`;

/** `given` also has `stamp` and `exported`. A record's stamp is its deadline, which is exact to the microsecond. */
export const SET_EXPORTED = `${RECORDS}
if redis.call('ZSCORE', deadlines, record) ~= given.stamp then return end
passMaxmemory()
if given.exported then redis.call('ZADD', exported, 'NX', now, record) else redis.call('ZREM', exported, record) end
`;

/** The record key is that of the prefix. The key to start after and a count follow in ARGV. Nil means: call again. */
export const KEYS = `${RECORDS}
local prefix = string.sub(record, 1, -2)
local from = string.sub(ARGV[2], 1, #prefix) == prefix and '(' .. ARGV[2] or '[' .. prefix
local keys, stale = redis.call('ZRANGEBYLEX', names, from, '(' .. prefix .. '\\255', 'LIMIT', 0, ARGV[3]), false
for _, key in ipairs(keys) do
  if not exists(key) and not isLost(key) then stale = remove(key) end
end
if stale then return nil end
return keys
`;

/** Returns nil if there was nothing, or else the write's number. */
export const DELETE = `${RECORDS}
local wasLost = isLost(record)
if remove(record) == 0 and not wasLost then return nil end
return isListed(record) and announce('delete', record) or 0
`;

/** KEYS: the register. ARGV: the new value, then the expected one unless the register is expected to be unset. */
export const SWAP = `
if redis.call('GET', KEYS[1]) ~= (ARGV[2] or false) then return 0 end
-- This frees memory, so the fleet can be controlled while Redis is full.
redis.call('DEL', KEYS[1])
redis.call('SET', KEYS[1], ARGV[1])
return 1
`;
