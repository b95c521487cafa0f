-- Put first in each script that uses the registry of local tiers.
-- The registry is a sorted set. Its first member is its identity, which is the server's epoch and
-- the time it was made, scored minus the count of announcements. The others are the holders, each
-- scored with the end of its lease in milliseconds. The holder "lost" stands for those of an
-- earlier registry, whose leases may still run.
-- KEYS: the registry
-- ARGV: epoch, term (ms), the caller's own holder or "", the identity under which the caller last
--       saw other holders or ""; the script's
local registry, term, own, known = KEYS[1], tonumber(ARGV[2]), ARGV[3], ARGV[4]
local epoch, time = string.sub(redis.sha1hex(ARGV[1]), 1, 8), redis.call('TIME')
local shown = time[1] * 1000000 + time[2]
local now = math.floor(shown / 1000)
local head = redis.pcall('ZRANGE', registry, 0, 0, 'WITHSCORES')
local identity, count = head[1], -(tonumber(head[2]) or 0)

-- Starts the registry anew unless it is this server's.
local function open()
  redis.call('PEXPIRE', registry, 3600000) -- After which Redis allows a write even at maxmemory.
  local lost = known ~= '' and known ~= identity
  if not identity or string.sub(identity, 1, 8) ~= epoch then
    lost = lost or identity
    identity, count = epoch .. string.format('%.0f', shown), 0
    redis.call('DEL', registry)
    redis.call('ZADD', registry, 0, identity)
    redis.call('PEXPIRE', registry, 3600000)
  end
  if lost then
    redis.call('ZADD', registry, math.floor(string.sub(identity, 9) / 1000) + term + 1, 'lost')
  end
end

-- The leases that still run, among the members of these ranks. It removes the others.
local function running(first, last)
  local members, ends = redis.call('ZRANGE', registry, first, last, 'WITHSCORES'), {}
  for index = members[1] == identity and 3 or 1, #members, 2 do
    local holder, at = members[index], tonumber(members[index + 1])
    if at <= now then
      redis.call('ZREM', registry, holder)
    elseif at <= now + term + 1 then
      ends[holder] = at
    else -- The clock has gone back.
      ends[holder] = now + term
      redis.call('ZADD', registry, now + term, holder)
    end
  end
  return ends
end

-- One row, of the identity and then each other holder with the milliseconds left of its lease.
-- The pipeline takes the time off.
local function answer(ends)
  local row = {identity or ''}
  for holder, at in pairs(ends) do
    if holder ~= own then
      row[#row + 1], row[#row + 2] = holder, at - now
    end
  end
  return {row, shown}
end

