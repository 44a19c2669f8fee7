-- Whether a key is missing or holds this type: 'string', 'hash' or 'any'. It asks by commands that
-- snowshed's user is allowed anyway.
local function holds(key, wanted)
  if wanted == 'any' then return true end
  local found
  if wanted == 'hash' then found = redis.pcall('HGET', key, '') else found = redis.pcall('GET', key) end
  if type(found) ~= 'table' then return true end
  if not string.find(found.err, '^WRONGTYPE') then error(found) end
  return false
end

