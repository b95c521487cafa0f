-- Lists the holders, and announces a change if there are others than the caller's own.
-- ARGV: as in tiers.lua; the holders' channel, and the text, or "" only to ask
-- Publishes "a", the identity, the count with this one, and the text. A holder that does not get
-- the message finds the count ahead when it renews.
-- Returns as tiers.lua says.
if not identity and known == '' then
  return answer({})
end
open()
local reply = answer(running(1, -1))
if reply[1][2] and ARGV[6] ~= '' then
  redis.call('ZADD', registry, -(count + 1), identity)
  redis.pcall('PUBLISH', ARGV[5], string.format('a%s %d ', identity, count + 1) .. ARGV[6])
end
return reply
