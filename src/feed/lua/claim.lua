#!lua flags=allow-oom
-- KEYS: the state. ARGV: the new term. Gives the last leader's ledger.
redis.call('HSET', KEYS[1], 'term', ARGV[1])
return redis.call('HGET', KEYS[1], 'ledger')
