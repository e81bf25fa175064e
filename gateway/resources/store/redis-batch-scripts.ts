// The scripts that act on many records at once. The records' keys follow `given` in ARGV.
import { RECORDS } from './redis-scripts.js';

/** `given` also has `lists`. Returns, as JSON, each record's facts and the ends of its lists, joined by line breaks. */
export const SKIM = `${RECORDS}
local fields, views = {}, {}
for at, list in ipairs(given.lists) do fields[2 * at - 1], fields[2 * at] = list, list .. 0 end
for i = 2, #ARGV do
  local values, lists = redis.call('HMGET', ARGV[i], unpack(fields)), {}
  for at, list in ipairs(given.lists) do
    local length = tonumber(values[2 * at - 1] or 0)
    lists[at] = values[2 * at]
    if length > 1 then lists[at] = lists[at] .. '\\n' .. redis.call('HGET', ARGV[i], list .. (length - 1)) end
  end
  views[i - 1] = {lists, facts(ARGV[i])}
end
return cjson.encode(views)
`;

/** `given` may have the `cursor`. Returns the next one, and the records if they are known. */
export const CHANGES = `${RECORDS}
passMaxmemory()
for _, key in ipairs(expired(1000)) do lose(key, score(deadlines, key)) end
-- A restart, or a verdict on one, changes records without naming them.
local era, changed = epoch .. '/' .. (lostThrough or ''), redis.call('HGET', history, 'changed') or '0'
local cursor = era .. ' ' .. changed
local earlier, seen = string.match(given.cursor or '', '(.*) (%d+)')
local unseen = changed - (seen or 0)
if earlier ~= era or unseen < 0 or unseen > redis.call('LLEN', changes) then return {cursor} end
return {cursor, unseen > 0 and redis.call('LRANGE', changes, -unseen, -1) or {}}
`;

/** `given` also has `holder` and `ms`, and for a new lease each record's stamp in `stamps`. Returns 1 or 0. */
export const LEASE = `${RECORDS}
local held = {}
for i = 2, #ARGV do
  local key = ARGV[i]
  local holder, leased = unpack(redis.call('HMGET', key, 'holder', 'leased'))
  if given.stamps then
    if not exists(key) or isLost(key) or tonumber(leased or 0) > now then return 0 end
    if redis.call('ZSCORE', deadlines, key) ~= given.stamps[i - 1] then return 0 end
  end
  if given.stamps or holder == given.holder then held[#held + 1] = key end
end
passMaxmemory()
for _, key in ipairs(held) do
  redis.call('HSET', key, 'holder', given.holder, 'leased', now + given.ms)
  redis.call('ZREM', exported, key)
  noteChange(key)
end
return #held == #ARGV - 1 and 1 or 0
`;

/** `given` also has `holder`. Returns nil, or for each record the write's number, which is 0 if there was none. */
export const DELETE_LEASED = `${RECORDS}
for i = 2, #ARGV do
  if exists(ARGV[i]) and redis.call('HGET', ARGV[i], 'holder') ~= given.holder then return nil end
end
passMaxmemory()
local writes = {}
for i = 2, #ARGV do
  writes[i - 1] = exists(ARGV[i]) and remove(ARGV[i]) and announce('delete', ARGV[i]) or 0
end
return writes
`;
