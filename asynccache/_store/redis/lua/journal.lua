-- Put first in each script that uses the journal. It takes its own keys and arguments away.
-- The journal is a sorted set of the names that changed last, by their digests, each with the time
-- of its change in microseconds. It knows of every change since its oldest member. One member,
-- scored "inf", names the server's epoch.
-- KEYS: the script's; then some wide tags and the journal, if this call can reach those
-- ARGV: epoch; the script's; the number of wide tags; the journal's capacity, or 0 for no journal
local epoch = 'epoch ' .. table.remove(ARGV, 1)
local capacity, wide_count = tonumber(table.remove(ARGV)), tonumber(table.remove(ARGV))
local journal, wide_tags, shown = capacity > 0 and table.remove(KEYS), {}, 0
for index = 1, wide_count do
  wide_tags[index] = table.remove(KEYS)
end
if journal then
  local time = redis.call('TIME')
  shown = time[1] * 1000000 + time[2]
end
local score = string.format('%.0f', shown)

local function member(name)
  return string.sub(redis.sha1hex(name), 1, 16)
end

-- Starts the journal anew unless it is this server's, since another may have lost its end.
local function open_journal()
  if type(redis.pcall('ZSCORE', journal, epoch)) ~= 'string' then
    redis.call('DEL', journal)
    redis.call('ZADD', journal, score, 'opened', 'inf', epoch)
  end
  redis.call('PEXPIRE', journal, 3600000)
end

local function write_names(names)
  local words = {}
  for index, name in ipairs(names) do
    words[2 * index - 1], words[2 * index] = score, member(name)
  end
  open_journal()
  if redis.call('ZADD', journal, unpack(words)) > 0 then
    local excess = redis.call('ZCARD', journal) - capacity
    if excess > 0 then
      redis.call('ZREM', journal, unpack(redis.call('ZRANGE', journal, 0, excess - 1)))
    end
  end
end

-- A journal that cannot take a change must not be trusted, and must not fail it either.
local function log_names(names)
  if not pcall(write_names, names) then
    redis.call('DEL', journal)
  end
end

-- Notes that the tags under these keys have changed, and deletes the wide tags.
local function log(keys)
  if journal and keys[1] then
    redis.call('DEL', unpack(wide_tags)) -- After which Redis allows a write even at maxmemory.
    local names, start = {}, #journal - #'c:{changes}' + 1
    for _, list in ipairs({keys, wide_tags}) do
      for _, key in ipairs(list) do
        names[#names + 1] = string.sub(key, start)
      end
    end
    log_names(names)
  end
end

-- Takes away the last of `columns` columns of keys.
local function last_keys(columns)
  local keys = {}
  for row = #KEYS / columns, 1, -1 do
    keys[row] = table.remove(KEYS)
  end
  return keys
end

-- The replies, and after them the time, which the pipeline takes off.
local function timed(replies)
  replies[#replies + 1] = shown
  return replies
end

