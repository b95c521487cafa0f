-- Stores loaded values and ends their leases.
-- KEYS: entries, leases
-- ARGV: wake channel, drop channel; tokens, fresh (ms), kept (ms), 1 to tell local tiers, bodies
-- Returns for each 1 if the token still held the lease, else 0 with nothing changed.
local rows, leases, now, replies, ended = #KEYS / 2, read_leases(), now_ms(), {}, {}
for row = 1, rows do
  local entry, at = KEYS[row], 2 + row
  replies[row] = 0
  if holds(leases[row], ARGV[at]) then
    write_entry(entry, ARGV[at + 4 * rows], now, ARGV[at + rows], ARGV[at + 2 * rows])
    wake(leases[row], ARGV[1], 's', entry)
    if ARGV[at + 3 * rows] == '1' then
      publish(ARGV[2], 'd', entry)
    end
    replies[row], ended[#ended + 1] = 1, KEYS[rows + row]
  end
end
-- This comes last: once a script has deleted anything, Redis lets it exceed maxmemory.
delete_all(ended)
return replies
