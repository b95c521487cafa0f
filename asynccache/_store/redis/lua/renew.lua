-- Extends a load lease.
-- KEYS: lease
-- ARGV: token, lease (ms)
-- Returns 1 if the token still held it, else 0.
local _, holder = read_lease(KEYS[1])
if holder ~= ARGV[1] then
  return 0
end
return redis.call('PEXPIRE', KEYS[1], ARGV[2])
