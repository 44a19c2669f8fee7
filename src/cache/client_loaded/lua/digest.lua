-- KEYS: some keys, then for each the mark of the application's own invalidation.
-- Gives for each that holds a string what tells its value from any later one, and 1 if it is marked.
local count, answers = #KEYS / 2, {}
for at = 1, count do
  local value = redis.pcall('GET', KEYS[at])
  answers[at] = type(value) == 'string' and {
    redis.sha1hex(value) .. redis.call('PEXPIRETIME', KEYS[at]),
    redis.call('EXISTS', KEYS[count + at]),
  }
end
return answers
