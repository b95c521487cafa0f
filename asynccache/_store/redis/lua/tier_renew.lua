-- Takes, renews or ends the caller's lease, and tells it so behind all earlier announcements.
-- ARGV: as in tiers.lua; 1 to hold the lease or 0 to end it, the caller's channel, text to repeat
-- Publishes "e", the identity, the count, 1 if the lease was still running or else 0, and the text.
-- Returns as tiers.lua says, but only of the latest leases: all holders do this all the time.
open()
local was_running = (tonumber(redis.call('ZSCORE', registry, own)) or 0) > now
running(1, 2)
local ends = running(-2, -1)
local state = string.format('e%s %d %d ', identity, count, was_running and 1 or 0)
redis.call('PUBLISH', ARGV[6], state .. ARGV[7]) -- First: a user that may not is never a holder.
if ARGV[5] == '1' then
  redis.call('ZADD', registry, now + term + 1, own)
else
  redis.call('ZREM', registry, own)
end
return answer(ends)
