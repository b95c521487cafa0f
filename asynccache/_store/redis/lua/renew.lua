-- Extends load leases.
-- KEYS: leases
-- ARGV: lease (ms); tokens
-- Returns for each 1 if the token still held it, else 0.
local leases, replies = redis.call('MGET', unpack(KEYS)), {}
for row = 1, #KEYS do
  replies[row] = holds(leases[row], ARGV[1 + row]) and redis.call('PEXPIRE', KEYS[row], ARGV[1]) or 0
end
return replies
