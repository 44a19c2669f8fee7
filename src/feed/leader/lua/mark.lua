#!lua flags=allow-oom
-- KEYS: the mark. ARGV: the new mark; the one that it replaces, or ''.
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[2] then return 0 end
redis.call('SET', KEYS[1], ARGV[1])
return 1
