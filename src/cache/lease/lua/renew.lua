-- KEYS: the key, its lease. ARGV: a token, the lease's life in ms, the most ms the key may have left.
local left = redis.call('PTTL', KEYS[1])
if left < 0 or left > tonumber(ARGV[3]) then return false end
local value = read(KEYS[1])
if type(value) ~= 'string' then return false end
local digest = redis.sha1hex(value)
return redis.call('SET', KEYS[2], ARGV[1], 'NX', 'PX', ARGV[2]) and digest
