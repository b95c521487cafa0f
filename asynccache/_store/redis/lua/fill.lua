-- Stores a loaded value and releases its lease.
-- KEYS: entry, lease
-- ARGV: token, fresh (ms), kept (ms), wake channel, drop channel or "", body
-- Returns 1 if the token still held the lease, else 0 with nothing changed.
local state, holder = read_lease(KEYS[2])
if holder ~= ARGV[1] then
  return 0
end
-- The write comes first: once a script has deleted anything, Redis lets it exceed maxmemory.
write_entry(KEYS[1], ARGV[6], now_ms(), ARGV[2], ARGV[3])
end_lease(KEYS[2], state, ARGV[4], 's', KEYS[1])
publish(ARGV[5], 'd', KEYS[1])
return 1
