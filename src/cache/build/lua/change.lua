-- The keys' rows have changed. ARGV[4]: how long a follower may take to hear of it, in ms. Then for
-- each key: 'row' to delete it and record that; 'bulk' for the same, but making no record for a key
-- that has none; or 'record' to leave the key itself.
for at = 1, count do
  local record, step = read_record(at), ARGV[4 + at]
  if step ~= 'record' then redis.call('UNLINK', KEYS[at]) end
  if step ~= 'bulk' or found[at] then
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
