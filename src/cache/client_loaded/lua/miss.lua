-- Readers are about to get nil. ARGV[4]: how long builds may take, in ms. ARGV[5]: the most ms that
-- a key may have left for a refresh. Then for each key, packed in one: the kind of miss, and three
-- for `add_lost_misses`.
-- Gives for each a value that the reader can have instead, or else its record's id in a list.
local answers, patience, window = {}, tonumber(ARGV[4]), tonumber(ARGV[5])
for at = 1, count do
  local key, lease = KEYS[at], KEYS[count + at]
  local kind, id, recorded, unrecorded = struct.unpack('<ssdd', ARGV[5 + at])
  local value = kind ~= 'untrusted' and kind ~= 'reread' and redis.pcall('GET', key)
  local record = read_record(at)
  if value and kind == 'refresh' and record.refreshed_until == 0 then
    local left = redis.call('PTTL', key)
    if left >= 0 and left <= window and redis.call('SET', lease, 'building', 'NX', 'PX', window) then
      record.replace_until, record.refreshed_until = now + build_timeout, now + 2 * window
      value = false
    end
  end
  if type(value) == 'string' then
    answers[at] = value
  else
    add_lost_misses(record, id, recorded, unrecorded)
    if kind == 'reread' then
      record.uncounted_until = math.max(record.uncounted_until, now + patience)
    else
      record.fresh, record.fresh_until = record.fresh + 1, now + build_timeout
    end
    write_record(at, record)
    if kind == 'leased' then redis.call('PEXPIRE', lease, patience) end
    answers[at] = {record.id}
  end
end
return answers
