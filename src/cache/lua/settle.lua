-- KEYS: the key, its lease. ARGV: the token, the digest of the value that may be replaced,
-- 'value', 'absent' or 'release', a life in ms or 0, the value.
if redis.call('GET', KEYS[2]) ~= ARGV[1] then return 0 end
local current = redis.pcall('GET', KEYS[1])
local unchanged = type(current) ~= 'table' and (current and redis.sha1hex(current) or '') == ARGV[2]
local stored
if unchanged and ARGV[3] == 'absent' then
  if current then redis.call('UNLINK', KEYS[1]) end
  if redis.pcall('SET', KEYS[2], 'absent', 'PX', ARGV[4]).ok then return 1 end
elseif unchanged and ARGV[3] == 'value' and ARGV[4] == '0' then
  stored = redis.pcall('SET', KEYS[1], ARGV[5]).ok
elseif unchanged and ARGV[3] == 'value' then
  stored = redis.pcall('SET', KEYS[1], ARGV[5], 'PX', ARGV[4]).ok
end
-- Last, because Redis lets a script that has already written go past maxmemory.
redis.call('DEL', KEYS[2])
if stored then return 1 end
return unchanged and 2 or 0
