-- As string.lua, for a hash. Its value is the reply to HGETALL in RESP2.
local function read(key)
  local parts = redis.pcall('HGETALL', key)
  if parts.err then return parts end
  for at, part in ipairs(parts) do parts[at] = '$' .. #part .. '\r\n' .. part .. '\r\n' end
  return #parts > 0 and '*' .. #parts .. '\r\n' .. table.concat(parts)
end

local function write(key, value, life, replaces)
  local parts, from = {}, string.find(value, '\n', 1, true) + 1
  while from <= #value do
    local body = string.find(value, '\n', from, true) + 1
    local after = body + tonumber(string.sub(value, from + 1, body - 3))
    parts[#parts + 1], from = string.sub(value, body, after - 1), after + 2
  end
  local function call(...) return type(redis.pcall(...)) == 'number' end
  local is_stored = not replaces or call('UNLINK', key)
  -- Lua passes only some thousands of arguments.
  for first = 1, #parts, 1000 do
    is_stored = is_stored and call('HSET', key, unpack(parts, first, math.min(first + 999, #parts)))
  end
  is_stored = is_stored and (life == 'forever' or call('PEXPIRE', key, life))
  if not is_stored then redis.pcall('UNLINK', key) end
  return is_stored
end

