-- KEYS: some keys of one route, then the lease or the build record of each. ARGV: the route's type,
-- and 1 if those are build records.
-- Gives for each 1 if it has a value or one is being made, 2 if it holds another type, and otherwise 0.
local count, found = #KEYS / 2, {}
for at = 1, count do
  if redis.call('EXISTS', KEYS[at]) == 1 then
    found[at] = holds(KEYS[at], ARGV[1]) and 1 or 2
  else
    local beside = redis.call('GET', KEYS[count + at])
    -- A record names its open misses so in every format. One with none only tells of a change.
    local is_open = beside and (ARGV[2] ~= '1' or string.find(beside, '"fresh') or string.find(beside, '"stale'))
    found[at] = is_open and 1 or 0
  end
end
return found
