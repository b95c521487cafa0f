-- Fails on a server that is loading, full or read-only.
-- KEYS: a scratch key
-- Returns 1.
redis.call('SET', KEYS[1], '1', 'PX', 1000)
return 1
