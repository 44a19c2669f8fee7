-- KEYS: some keys. Has Redis tell the clients that track those which are missing.
for _, key in ipairs(KEYS) do
  if redis.call('SET', key, '', 'NX') then redis.call('DEL', key) end
end
