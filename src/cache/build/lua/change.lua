-- The keys' rows have changed. ARGV[4]: how long a follower may take to hear of it, in ms.
redis.call('UNLINK', unpack(KEYS, 1, count))
for at = 1, count do
  local record = read_record(at)
  if record.fresh > 0 then
    add_stale(record, record.fresh, record.fresh_until)
    record.fresh = nil
  end
  record.suspect_until, record.cap_until = rawget(record, 'uncounted_until'), nil
  record.changed_until = now + ARGV[4]
  write_record(at, record)
end
return 1
