-- Clients have just asked for the keys' TTLs. Gives `hidden_ttl` for each, also if a change has come
-- since, or else 0.
local answers = {}
for at = 1, count do
  local record, left = read_record(at), redis.call('PTTL', KEYS[at])
  if record.expires and has_cap(record, left) then
    answers[at] = hidden_ttl(record)
  else
    answers[at] = left == -2 and record.hidden_ttl or 0
  end
end
return answers
