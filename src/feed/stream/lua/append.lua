-- KEYS: the stream; for a leader, the state too. ARGV[4]: the leader's last entry's id, or ''. Then
-- the entry's fields. Gives its id, or -2 if that last entry is gone.
--
-- Entries come in generations. Each names the entry that its generation began after, and counts
-- the generation's bytes so far. The stream keeps the present generation and the one before.
local GENERATION_BYTES, ENTRY_BYTES, FIELD_BYTES = 512 * 1024, 96, 4
local refused = KEYS[2] and refusal(KEYS[2])
if refused then return refused end
if ARGV[4] ~= '' and not redis.call('XREVRANGE', KEYS[1], ARGV[4], ARGV[4])[1] then return -2 end
if KEYS[2] then store(KEYS[2]) end

local last = redis.call('XREVRANGE', KEYS[1], '+', '-', 'COUNT', 1)[1]
local previous, fields = last and last[1] or '0-0', last and last[2] or {}
local since, bytes = previous, 0
if fields[3] == 'since' then since, bytes = fields[4], tonumber(fields[6]) end
if bytes > GENERATION_BYTES then
  redis.call('XTRIM', KEYS[1], 'MINID', since)
  since, bytes = previous, 0
end
for at = 5, #ARGV do bytes = bytes + #ARGV[at] + FIELD_BYTES end
local id = redis.call('XADD', KEYS[1], '*',
  'prev', previous, 'since', since, 'bytes', bytes + ENTRY_BYTES, unpack(ARGV, 5))
local two_minutes_ago = tonumber(string.match(id, '%d+')) - 120000
redis.call('XTRIM', KEYS[1], 'MINID', '~', string.format('%.0f', two_minutes_ago))
return id
