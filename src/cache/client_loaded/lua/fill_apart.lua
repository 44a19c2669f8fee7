-- Carries out clients' writes to a key whose record is out of reach, so that each is suspect.
-- KEYS: the key. ARGV: the route's type; how long the value may stay, in ms; then each write's
-- number of words, and its words. Gives each write's reply.
local replies, cursor = {}, 3
while cursor <= #ARGV do
  local words = tonumber(ARGV[cursor])
  local reply = words == 0 or redis.pcall(unpack(ARGV, cursor + 1, cursor + words))
  replies[#replies + 1], cursor = type(reply) == 'table' and reply.ok or reply, cursor + words + 1
end
if holds(KEYS[1], ARGV[1]) then
  if ARGV[2] == '0' then redis.call('UNLINK', KEYS[1]) else redis.call('PEXPIRE', KEYS[1], ARGV[2], 'LT') end
end
return replies
