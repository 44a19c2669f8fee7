-- Answers TTL, PTTL, EXPIRETIME or PEXPIRETIME as if the key had no cap. It is sent in full each
-- time, so it does without record.lua. KEYS: the key, its lease and its record. The last of ARGV is
-- the command, in lower case, with '?' after it if an uncapped key is to give nothing.
local text, command, is_optional = redis.call('GET', KEYS[3]), string.match(ARGV[#ARGV], '(%a+)(%??)')
local record, time = text and cjson.decode(text) or {}, redis.call('TIME')
local now, left = time[1] * 1000 + math.floor(time[2] / 1000), redis.call('PTTL', KEYS[1])
if not (record.expires and record.cap_until) or left < 0 or math.abs(now + left - record.cap_until) >= 50 then
  return {is_optional == '' and redis.call(command, KEYS[1])}
end
if record.expires < 0 then return {-1} end
local answer = record.expires - (string.find(command, 'ttl') and now or 0)
return {string.sub(command, 1, 1) == 'p' and answer or math.floor((answer + 500) / 1000)}
