-- KEYS: a hash. ARGV: whether to go ahead if it is missing; the kind of write; then its command,
-- without the key. Gives nothing if it did not. Otherwise it gives a list of the command's reply.
local key, kind = KEYS[1], ARGV[2]
local was_there = redis.call('EXISTS', key) == 1
if not was_there and ARGV[1] ~= 'even if missing' then return false end
local reply = redis.pcall(ARGV[3], key, unpack(ARGV, 4))
if type(reply) == 'table' and reply.err then return reply end
-- Lua's numbers have too few digits for its result.
if kind == 'sum' then
  local digits = redis.pcall('HGET', key, ARGV[4])
  if type(digits) == 'string' then reply = digits end
end
-- A field that expired alone would leave a hole, so the row goes with the first that does.
if kind == 'expiring' and was_there then
  was_there = pcall(function()
    local parts = redis.call('HGETALL', key)
    for at = 1, #parts, 2 do
      local left = redis.call('HPTTL', key, 'FIELDS', 1, parts[at])[1]
      if left >= 0 then redis.call('PEXPIRE', key, string.format('%.0f', left), 'LT') end
    end
  end)
end
if not was_there then redis.call('UNLINK', key) end
return {reply}
