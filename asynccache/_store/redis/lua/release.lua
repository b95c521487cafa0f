-- Gives up load leases without storing. A lease that has another holder stays with that one.
-- KEYS: entries, leases
-- ARGV: wake channel, drop channel; tokens, messages for waiters, 1 to delete the old entry,
--       failures or 0 for no back-off, lives of the back-off markers (ms)
-- Returns for each 1 if the token still held the lease, else 0 with nothing changed.
local rows, replies = #KEYS / 2, {}
for row = 1, rows do
  local entry, lease, at = KEYS[row], KEYS[rows + row], 2 + row
  local value = redis.pcall('GET', lease)
  local first, last = holds(value, ARGV[at])
  replies[row] = first and 1 or 0
  if first then
    local before, after = string.sub(value, 3, first - 2), string.sub(value, last + 2)
    local others = before .. (before ~= '' and after ~= '' and ' ' or '') .. after
    local remaining = others ~= '' and redis.call('PTTL', lease) or 0
    redis.call('DEL', lease) -- After which Redis allows a write even at maxmemory.
    wake(value, ARGV[1], ARGV[at + rows], entry)
    if ARGV[at + 2 * rows] == '1' and redis.call('DEL', entry) == 1 then
      publish(ARGV[2], 'd', entry)
    end
    if remaining > 0 then
      redis.call('SET', lease, string.sub(value, 1, 2) .. others, 'PX', remaining)
    elseif ARGV[at + 3 * rows] ~= '0' then
      redis.call('SET', lease, '1B' .. ARGV[at + 3 * rows], 'PX', ARGV[at + 4 * rows])
    end
  end
end
return replies
