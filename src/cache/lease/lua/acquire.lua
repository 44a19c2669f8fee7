-- KEYS: some keys, then the lease of each. ARGV: a token, the leases' life in ms.
local count, claims = #KEYS / 2, {}
local any_exist = redis.call('EXISTS', unpack(KEYS, 1, count)) > 0
for at = 1, count do
  local value = any_exist and read(KEYS[at])
  if value then
    claims[at] = type(value) == 'table' and 3 or value
  else
    local holder = redis.call('SET', KEYS[count + at], ARGV[1], 'NX', 'GET', 'PX', ARGV[2])
    claims[at] = not holder and 1 or holder == 'absent' and 2 or 0
  end
end
return claims
