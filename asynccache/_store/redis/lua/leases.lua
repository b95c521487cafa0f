-- Put before each script that handles entries or their leases.
-- A lease is "1" (its format), a state, and then its holders' tokens, with spaces between. The
-- state is L for loading, W for loading with waiters, or B for backing off, when a count of
-- failures takes the tokens' place.
-- Most of these scripts take rows. Their keys, and their last arguments, come column by column.

-- The state and holders in a lease's value, or nothing if it is absent or something else.
local function parse_lease(value)
  if type(value) == 'string' then
    return string.match(value, '^1([LWB])(.+)$')
  end
end

local function read_lease(key)
  return parse_lease(redis.pcall('GET', key))
end

-- The values of the second half of the keys.
local function read_leases()
  return redis.call('MGET', unpack(KEYS, #KEYS / 2 + 1))
end

-- Where the token starts and ends in a lease's value, if it is one of the holders.
local function holds(value, token)
  if type(value) == 'string' then
    return string.find(value, token, 3, true)
  end
end

-- The first bytes of an entry, or "" if the key is absent or holds another type.
local function head_of(key, last)
  local head = redis.pcall('GETRANGE', key, '0', last or '29')
  return type(head) == 'string' and head or ''
end

-- Messages only save time, so a user that may not publish can still write.
local function publish(channel, message, key)
  redis.pcall('PUBLISH', channel, message .. key)
end

-- Tells the waiters, if the lease with this value has any.
local function wake(value, channel, message, entry_key)
  if type(value) == 'string' and string.byte(value, 2) == 87 then
    publish(channel, message, entry_key)
  end
end

local function delete_all(keys)
  if keys[1] then
    redis.call('DEL', unpack(keys))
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

