-- Readers have missed the keys. ARGV[4]: the life of a lease in ms. ARGV[5]: how long builds may
-- take in ms, or 0 unless suspect fills are dropped.
-- Gives for each its value; 0 if the reader is to build it; how many ms to wait for another's
-- build; or -1 if waiting is no use.
local answers, patience = {}, tonumber(ARGV[5])
for at = 1, count do
  local value, lease = redis.pcall('GET', KEYS[at]), KEYS[count + at]
  local record = not value and patience > 0 and read_record(at)
  if value then
    answers[at] = type(value) == 'table' and -1 or value
  elseif record and record.stale > 0 then
    -- No fill can stay until every open build has ended, so readers wait for that. A build may
    -- never end, so they wait only for a fifth of the time.
    local phase = (now - record.stale_until + build_timeout) % (5 * patience)
    answers[at] = phase < patience and patience - phase or -1
  elseif redis.call('SET', lease, 'building', 'NX', 'PX', ARGV[4]) then
    answers[at] = 0
  else
    answers[at] = math.max(redis.call('PTTL', lease), 1)
  end
end
return answers
