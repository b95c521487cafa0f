-- Gives up a load lease without storing.
-- KEYS: entry, lease
-- ARGV: token, news for waiters, wake channel, drop channel or "" to keep the old entry,
--       failures or 0 for no back-off, life of the back-off marker (ms)
-- Returns 1 if the token still held the lease, else 0 with nothing changed.
local state, holder = read_lease(KEYS[2])
if holder ~= ARGV[1] then
  return 0
end
end_lease(KEYS[2], state, ARGV[3], ARGV[2], KEYS[1])
if ARGV[4] ~= '' and redis.call('DEL', KEYS[1]) == 1 then
  publish(ARGV[4], 'd', KEYS[1])
end
if ARGV[5] ~= '0' then
  redis.call('SET', KEYS[2], '1B' .. ARGV[5], 'PX', ARGV[6])
end
return 1
