-- Writes entries and revokes their leases, so that a running load cannot overwrite them.
-- KEYS: entries, leases, the entries' key tags
-- ARGV: deadline (ms), wake channel, drop channel; fresh (ms), kept (ms),
--       "=" and the head that must be there or "" to write regardless, bodies
-- Returns for each 1; or, with nothing changed, 0 if the head differs and -1 if the sender has
-- given up.
local key_tags, changed = last_keys(3), {}
local rows, leases, now, replies, ended = #KEYS / 2, read_leases(), now_ms(), {}, {}
local late = now > tonumber(ARGV[1])
for row = 1, rows do
  local entry, at = KEYS[row], 3 + row
  local guard = ARGV[at + 2 * rows]
  if late then
    replies[row] = -1
  elseif guard ~= '' and guard ~= '=' .. head_of(entry) then
    replies[row] = 0
  else
    write_entry(entry, ARGV[at + 3 * rows], now, ARGV[at], ARGV[at + rows])
    wake(leases[row], ARGV[2], 's', entry)
    publish(ARGV[3], 'd', entry)
    replies[row], ended[#ended + 1] = 1, KEYS[rows + row]
    changed[#changed + 1] = key_tags[row]
  end
end
delete_all(ended)
delete_all(changed)
log(changed)
return timed(replies)
