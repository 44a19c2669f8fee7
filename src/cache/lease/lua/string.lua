-- How the scripts that follow read and write a string. `read` gives false for no value, and an
-- error's table for another type.
local function read(key) return redis.pcall('GET', key) end

local function write(key, value, life)
  if life == 'forever' then return redis.pcall('SET', key, value).ok end
  return redis.pcall('SET', key, value, 'PX', life).ok
end

