-- Describes a lock.
-- KEYS: lock, queue
-- Returns {the holder's token or "", ms left, waiters}.
local holder = string.match(tostring(redis.pcall('GET', KEYS[1])), '^1H(.*)$')
local waiters = tonumber(redis.pcall('ZCARD', KEYS[2])) or 0
return {holder or '', redis.call('PTTL', KEYS[1]), waiters}
