-- KEYS: some keys, then the lease of each. ARGV: the most ms that a value has left when its refresh
-- begins. Then for each key: its token; the digest of the value that may be replaced; a
-- life in ms, 'forever', 'absent' or 'release'; the value, or for
-- 'absent' the life of the mark.
local count, outcomes, spent = #KEYS / 2, {}, {}
local any_exist = redis.call('EXISTS', unpack(KEYS, 1, count)) > 0
local holders = redis.call('MGET', unpack(KEYS, count + 1))

-- A value that lasts longer has been set again since.
local function is_renewed(key)
  local left = redis.call('PTTL', key)
  return left == -1 or left > tonumber(ARGV[1])
end

for at = 1, count do
  outcomes[at] = 0
  if holders[at] == ARGV[4 * at - 2] then
    local key, lease, life, value = KEYS[at], KEYS[count + at], ARGV[4 * at], ARGV[4 * at + 1]
    local current = any_exist and read(key)
    local digest = type(current) == 'string' and redis.sha1hex(current) or current or ''
    if digest == ARGV[4 * at - 1] and life ~= 'release' and not (current and is_renewed(key)) then
      local is_stored
      if life == 'absent' then
        if current then redis.call('UNLINK', key) end
        is_stored = redis.pcall('SET', lease, 'absent', 'PX', value).ok
      else
        is_stored = write(key, value, life, current)
      end
      outcomes[at] = is_stored and 1 or 2
    end
    if life ~= 'absent' or outcomes[at] ~= 1 then spent[#spent + 1] = lease end
  end
end
-- Last, because Redis lets a script that has already written go past maxmemory.
if #spent > 0 then redis.call('DEL', unpack(spent)) end
return outcomes
