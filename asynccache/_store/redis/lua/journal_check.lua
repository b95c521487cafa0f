-- Says when names may last have changed.
-- KEYS: the journal, once for each row
-- ARGV: names
-- Returns for each the time in microseconds, negated if the journal cannot see back further.
local function oldest_time()
  open_journal()
  return tonumber(redis.call('ZRANGE', journal, 0, 0, 'WITHSCORES')[2])
end

local works, oldest = pcall(oldest_time)
local replies = {}
for row = 1, #ARGV do
  local changed = works and redis.call('ZSCORE', journal, member(ARGV[row]))
  replies[row] = tonumber(changed) or -(works and oldest or shown)
end
return timed(replies)
