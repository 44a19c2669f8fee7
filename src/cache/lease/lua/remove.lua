-- KEYS: some keys of one route. ARGV: its type, and how many ms they may stay.
-- Gives how many it has left alone, for holding another type.
local left = 0
if redis.call('EXISTS', unpack(KEYS)) == 0 then return left end
for _, key in ipairs(KEYS) do
  if not holds(key, ARGV[1]) then
    left = left + 1
  elseif ARGV[2] == '0' then
    redis.call('UNLINK', key)
  else
    redis.call('PEXPIRE', key, ARGV[2], 'LT')
  end
end
return left
