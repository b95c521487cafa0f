-- Says who is loading an entry.
-- KEYS: lease
-- Returns {token, remaining ms}, or nil.
local state, holder = read_lease(KEYS[1])
if state and state ~= 'B' then
  return {holder, redis.call('PTTL', KEYS[1])}
end
