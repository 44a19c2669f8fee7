#!lua flags=allow-oom
-- KEYS: the state. ARGV: the new term. Gives what was there.
local state = redis.call('HGETALL', KEYS[1])
redis.call('HSET', KEYS[1], 'term', ARGV[1])
return state
