-- KEYS: a hash. ARGV: whether to go ahead if it is missing; then a command, without its key.
-- Gives nothing if it did not. Otherwise it gives a list of the command's reply.
local was_there = redis.call('EXISTS', KEYS[1]) == 1
if not was_there and ARGV[1] ~= 'even if missing' then return false end
local reply = redis.pcall(ARGV[2], KEYS[1], unpack(ARGV, 3))
if type(reply) == 'table' and reply.err then return reply end
-- Lua's numbers have too few digits for its result.
if string.lower(ARGV[2]) == 'hincrby' then reply = redis.call('HGET', KEYS[1], ARGV[3]) end
if not was_there then redis.call('UNLINK', KEYS[1]) end
return {reply}
