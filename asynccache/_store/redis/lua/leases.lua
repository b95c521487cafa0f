-- Put before each script that handles a load lease.
-- A lease is "1" (its format), a state, and then the holder's token. The state is L for loading,
-- W for loading with waiters, or B for backing off, when a count of failures takes the token's place.

-- The state and token of the lease, or nothing if the key is absent or holds something else.
local function read_lease(key)
  local value = redis.pcall('GET', key)
  if type(value) == 'string' then
    return string.match(value, '^1([LWB])(.+)$')
  end
end

-- The first bytes of an entry, or "" if the key is absent or holds another type.
local function head_of(key, size)
  local head = redis.pcall('GETRANGE', key, 0, size - 1)
  return type(head) == 'string' and head or ''
end

-- On no channel if it is "". Messages only save time, so a user that may not publish can write.
local function publish(channel, news, key)
  if channel ~= '' then
    redis.pcall('PUBLISH', channel, news .. key)
  end
end

-- Deletes the lease, whose state the caller has read, and wakes its waiters.
local function end_lease(key, state, wake_channel, news, entry_key)
  redis.call('DEL', key)
  if state == 'W' then
    publish(wake_channel, news, entry_key)
  end
end

local function now_ms()
  local time = redis.call('TIME')
  return time[1] * 1000 + time[2] / 1000
end

-- Writes an entry. `kept_ms` is "-1" for one that never expires.
local function write_entry(key, body, now, fresh_ms, kept_ms)
  local value = struct.pack('>d', now + fresh_ms) .. body
  if kept_ms == '-1' then
    redis.call('SET', key, value)
  else
    redis.call('SET', key, value, 'PX', kept_ms)
  end
end

