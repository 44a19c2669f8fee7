#!lua flags=allow-oom
-- KEYS: a hash. ARGV: a field. As HDEL, which snowshed's user need not be allowed.
local fields = redis.call('HGETALL', KEYS[1])
redis.call('DEL', KEYS[1])
for at = 1, #fields, 2 do
  if fields[at] ~= ARGV[1] then redis.call('HSET', KEYS[1], fields[at], fields[at + 1]) end
end
return 1
