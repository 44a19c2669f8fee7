-- Readers are about to get nil. For each key, packed in one: the kind of miss; how many ms a build
-- usually takes at most; the most ms that the key may have left for a refresh; and four for
-- `add_lost_misses`.
-- Gives for each a value that the reader can have instead, or else its record's `id` and `last`.
local answers = {}
for at = 1, count do
  local key, lease, record = KEYS[at], KEYS[count + at], read_record(at)
  local kind, patience, window, id, last, recorded, unrecorded =
    struct.unpack('<sddssdd', ARGV[FIRST_ENTRY + at - 1])
  local value, held
  if kind ~= 'untrusted' and kind ~= 'reread' then
    value, held = read_value(key)
    if not value then record.value = nil end
  end
  if value and kind == 'refresh' and record.refreshed_until <= now then
    local left = redis.call('PTTL', key)
    if left >= 0 and left <= window and redis.call('SET', lease, 'building', 'NX', 'PX', window) then
      record.is_refreshing, record.refreshed_until, value = true, now + 2 * window, false
    end
  end
  if value and held == (wanted == 'hash' and 'hash' or 'string') then
    answers[at] = value
    if kind == 'leased' then redis.call('DEL', lease) end
  else
    add_lost_misses(record, id, last, recorded, unrecorded)
    open_misses(record, 'fresh_misses', 1, kind == 'reread' and patience or build_timeout)
    write_record(at, record)
    if kind == 'leased' then redis.call('PEXPIRE', lease, patience) end
    answers[at] = {record.id, stamp}
  end
end
return answers
