-- The keys' rows have changed. For each key, packed in one: how many ms a sidecar may take to hear
-- of it, and a step. 'delete_key' is also recorded; 'delete_key_in_bulk' makes no record for a key
-- that has none; and 'leave_key' is only recorded.
for at = 1, count do
  local earlier, unheard_for, step = read_record(at), struct.unpack('<ds', ARGV[FIRST_ENTRY + at - 1])
  if step ~= 'delete_key_in_bulk' or found[at] then
    local deleted = earlier.value or step ~= 'leave_key' and not is_strict and digest_of(KEYS[at])
    local record = setmetatable({
      id = earlier.id, last = earlier.last, missed_until = earlier.missed_until,
      fresh_misses = earlier.fresh_misses, stale_misses = earlier.stale_misses,
      changed_until = now + unheard_for,
      old = deleted and {deleted} or earlier.old, deleted = deleted or earlier.deleted,
    }, zeroed)
    age_misses(record)
    local others = total_in_format_1(earlier)
    if others > 0 then open_misses(record, 'stale_misses', others, build_timeout) end
    write_record(at, record)
  end
  if step ~= 'leave_key' then redis.call('UNLINK', KEYS[at]) end
end
return 1
