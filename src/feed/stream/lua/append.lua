#!lua flags=allow-oom
-- KEYS: the stream; for a leader, the state too.
-- ARGV: the leader's term, its ledger or '', its last entry's id or '', then the entry's fields.
if KEYS[2] then
  local term = redis.call('HGET', KEYS[2], 'term')
  if term ~= ARGV[1] then return term and 0 or -1 end
  if ARGV[3] ~= '' and not redis.call('XREVRANGE', KEYS[1], ARGV[3], ARGV[3])[1] then return -2 end
  if ARGV[2] ~= '' then redis.call('HSET', KEYS[2], 'ledger', ARGV[2]) end
end
local last = redis.call('XREVRANGE', KEYS[1], '+', '-', 'COUNT', 1)[1]
local id = redis.call('XADD', KEYS[1], 'MAXLEN', '~', 10000, '*',
  'prev', last and last[1] or '0-0', unpack(ARGV, 4))
local two_minutes_ago = tonumber(string.match(id, '%d+')) - 120000
redis.call('XTRIM', KEYS[1], 'MINID', '~', string.format('%.0f', two_minutes_ago))
return id
