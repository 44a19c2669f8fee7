-- KEYS: the key, its lease. ARGV: a token, the lease's life in ms.
local value = redis.pcall('GET', KEYS[1])
if type(value) == 'table' then return 3 end
if value then return value end
local holder = redis.call('SET', KEYS[2], ARGV[1], 'NX', 'GET', 'PX', ARGV[2])
if not holder then return 1 end
return holder == 'absent' and 2 or 0
