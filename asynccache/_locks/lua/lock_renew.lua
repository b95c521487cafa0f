-- Extends a hold.
-- KEYS: lock
-- ARGV: token, lease (ms)
-- Returns 1 if the token still held the lock, else 0.
if redis.pcall('GET', KEYS[1]) ~= '1H' .. ARGV[1] then
  return 0
end
return redis.call('PEXPIRE', KEYS[1], ARGV[2])
