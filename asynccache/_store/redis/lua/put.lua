-- Writes an entry and revokes its lease, so that a running load cannot overwrite it.
-- KEYS: entry, lease
-- ARGV: deadline (ms), fresh (ms), kept (ms), wake channel, drop channel,
--       size of an entry's head or 0 to write regardless, the head that must be there, body
-- Returns 1; or, with nothing changed, 0 if the head differs and -1 if the sender has given up.
local now = now_ms()
if now > tonumber(ARGV[1]) then
  return -1
end
if ARGV[6] ~= '0' and head_of(KEYS[1], ARGV[6]) ~= ARGV[7] then
  return 0
end
write_entry(KEYS[1], ARGV[8], now, ARGV[2], ARGV[3])
end_lease(KEYS[2], read_lease(KEYS[2]), ARGV[4], 's', KEYS[1])
publish(ARGV[5], 'd', KEYS[1])
return 1
