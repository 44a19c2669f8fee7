#!lua flags=allow-oom
-- How a leader shows that it still is one. ARGV: its term; a field of the state to store, or '', and
-- that field's value. Gives 0 if it has been deposed, and -1 if the state is gone.
local function refusal(state)
  local term = redis.call('HGET', state, 'term')
  if term ~= ARGV[1] then return term and 0 or -1 end
end

local function store(state)
  if ARGV[2] ~= '' then redis.call('HSET', state, ARGV[2], ARGV[3]) end
end

