-- The keys' rows have changed. For each key, packed in one: how many ms a sidecar may take to hear
-- of it, and a step. 'delete_key' is also recorded; 'delete_key_in_bulk' makes no record for a key
-- that has none; and 'leave_key' is only recorded.
for at = 1, count do
  local record, unheard_for, step = read_record(at), struct.unpack('<ds', ARGV[FIRST_ENTRY + at - 1])
  if step ~= 'delete_key_in_bulk' or found[at] then
    local stale = record.stale_misses
    for deadline, number in pairs(record.fresh_misses) do
      stale[deadline] = (stale[deadline] or 0) + number
    end
    local deleted = record.value or step ~= 'leave_key' and not is_strict and digest_of(KEYS[at])
    write_record(at, setmetatable({
      id = record.id, last = record.last, fresh_misses = {}, stale_misses = stale,
      missed_until = record.missed_until, changed_until = now + unheard_for,
      old = deleted and {deleted} or record.old,
      hidden_ttl = record.expires and hidden_ttl(record),
    }, zeroed))
  end
  if step ~= 'leave_key' then redis.call('UNLINK', KEYS[at]) end
end
return 1
