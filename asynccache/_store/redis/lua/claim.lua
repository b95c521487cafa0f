-- Takes the right to load entries, except where there is no need or someone else has it.
-- It also opens the journal, which then covers those loads.
-- KEYS: entries, leases
-- ARGV: lease (ms), back-off memory (ms); tokens, and modes (m, b, r, f or o) that are each
--       followed by the head of the entry that the caller rejected
-- Returns for each the count of failed loads if granted, -1 if the entry has changed, or
-- {holders, remaining ms} if busy, with no holders during a back-off.
local function claim(entry, lease, token, request)
  local mode = string.sub(request, 1, 1)
  if mode ~= 'f' then
    local head = head_of(entry)
    if head ~= '' and mode .. head ~= request then
      return -1
    end
  end
  local slow_holders
  if mode == 'o' then
    slow_holders, token = string.match(token, '^(.*) (.+)$')
  end
  if redis.call('SET', lease, '1L' .. token, 'NX', 'PX', ARGV[1]) then
    return 0
  end

  local state, holders = read_lease(lease)
  local remaining, failures = redis.call('PTTL', lease), 0
  if state == 'B' then
    failures = tonumber(holders) or 0
    if (mode == 'r' or mode == 'b') and remaining > tonumber(ARGV[2]) then
      return {'', remaining - ARGV[2]}
    end
  elseif state and holders == slow_holders then
    state, token = 'W', holders .. ' ' .. token
  elseif state and mode ~= 'f' and remaining >= 0 then
    if state == 'L' and mode ~= 'r' then
      redis.call('SETRANGE', lease, 1, 'W')
    end
    return {holders, remaining}
  end
  redis.call('SET', lease, (state == 'W' and '1W' or '1L') .. token, 'PX', ARGV[1])
  return failures
end

local rows, replies = #KEYS / 2, {}
for row = 1, rows do
  replies[row] = claim(KEYS[row], KEYS[rows + row], ARGV[2 + row], ARGV[2 + rows + row])
end
if journal then
  pcall(open_journal)
end
return timed(replies)
