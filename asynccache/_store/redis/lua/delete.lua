-- Deletes a tag, or an entry together with its lease. Redis allows this at maxmemory.
-- KEYS: tag, or entry and lease
-- ARGV: wake channel, drop channel or ""
-- Returns 1.
redis.call('DEL', KEYS[1])
if KEYS[2] then
  end_lease(KEYS[2], read_lease(KEYS[2]), ARGV[1], 'r', KEYS[1])
end
publish(ARGV[2], 'd', KEYS[1])
return 1
