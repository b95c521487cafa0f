-- Tells the local tiers that every copy of an implicit tag is gone.
-- KEYS: tag
-- ARGV: drop channel
-- Returns 1.
publish(ARGV[1], 'd', KEYS[1])
return 1
