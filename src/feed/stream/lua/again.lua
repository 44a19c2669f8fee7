#!lua flags=allow-oom
-- KEYS: the deletes that are owed, each scored by when it is due.
-- ARGV: 'owe', then pairs of a delay in ms and a member; or 'take'; or 'done', a score, members.
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
if ARGV[1] == 'owe' then
  -- Each takes about 128 bytes beside its name.
  local longest = 0
  for at = 3, #ARGV, 2 do longest = math.max(longest, #ARGV[at]) end
  if (redis.call('ZCARD', KEYS[1]) + #ARGV / 2) * (longest + 128) > 16 * 1024 * 1024 then
    return redis.error_reply('ERR 16 MiB of second deletes are owed already')
  end
  for at = 2, #ARGV, 2 do redis.call('ZADD', KEYS[1], now + ARGV[at], ARGV[at + 1]) end
elseif ARGV[1] == 'take' then
  -- Taking postpones, so that what a dead sidecar took comes due again.
  local due = redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', now, 'LIMIT', 0, 256)
  for _, member in ipairs(due) do redis.call('ZADD', KEYS[1], now + 5000, member) end
  return {now + 5000, due}
else
  for at = 3, #ARGV do
    if tonumber(redis.call('ZSCORE', KEYS[1], ARGV[at])) == tonumber(ARGV[2]) then
      redis.call('ZREM', KEYS[1], ARGV[at])
    end
  end
end
return 1
