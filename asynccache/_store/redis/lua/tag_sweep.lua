-- Closes one partition's copy of an implicit tag, or deletes it unless another sweep has closed it.
-- A closed tag is "0" (no token has this format), C, and the sweep's own random bytes.
-- KEYS: tag
-- ARGV: random bytes, how long to close it for (ms) or 0 to delete it
-- Returns 1.
local found, mine = tostring(redis.pcall('GET', KEYS[1])), '0C' .. ARGV[1]
if ARGV[2] ~= '0' then
  redis.call('DEL', KEYS[1]) -- After which Redis allows the write even at maxmemory.
  redis.call('SET', KEYS[1], mine, 'PX', ARGV[2])
elseif found == mine or string.sub(found, 1, 2) ~= '0C' then
  redis.call('DEL', KEYS[1])
end
return 1
