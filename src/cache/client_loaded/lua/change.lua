-- The keys' rows have changed. ARGV[4]: how long a follower may take to hear of it, in ms. Then for
-- each key: 'delete_key', which is also recorded; 'delete_key_in_bulk', which makes no record for a
-- key that has none; or 'leave_key', which is only recorded.
for at = 1, count do
  local record, step = read_record(at), ARGV[4 + at]
  if step ~= 'leave_key' then redis.call('UNLINK', KEYS[at]) end
  if step ~= 'delete_key_in_bulk' or found[at] then
    if record.fresh > 0 then
      add_stale(record, record.fresh, record.fresh_until)
      record.fresh = nil
    end
    record.suspect_until, record.cap_until = rawget(record, 'uncounted_until'), nil
    record.changed_until = now + ARGV[4]
    write_record(at, record)
  end
end
return 1
