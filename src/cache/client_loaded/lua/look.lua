-- Readers have missed the keys. For each key: the life of a lease in ms.
-- Gives for each its value; 0 if the reader is to build it; how many ms to wait for another's
-- build; or -1 if waiting is no use.
local answers = {}
for at = 1, count do
  local lease, value, held = KEYS[count + at], read_value(KEYS[at])
  local record = not value and is_strict and read_record(at)
  if value then
    answers[at] = held == (wanted == 'hash' and 'hash' or 'string') and value or -1
  elseif record and total(record.stale_misses) > 2 and not record.expires then
    -- The next few fills will be dropped.
    answers[at] = -1
  elseif redis.call('SET', lease, 'building', 'NX', 'PX', ARGV[FIRST_ENTRY + at - 1]) then
    answers[at] = 0
  else
    answers[at] = math.max(redis.call('PTTL', lease), 1)
  end
end
return answers
