-- Put before each script that distrusts a tag. versions.py has the format of a tag's version.

-- The tag's version, or nothing if it is absent, closed for deletion or something else.
local function read_version(key)
  local version = redis.pcall('GET', key)
  if type(version) == 'string' and #version == 13 and string.find(version, '^[12]') then
    return version
  end
end

-- Makes the version one that only durable values are valid for: "2", the second until which
-- stamp.lua must not replace it, and the identity and generation as they were.
local function distrust(key, version, closed_until)
  local remaining = redis.call('PTTL', key)
  version = '2' .. struct.pack('>I4', closed_until) .. string.sub(version, 6)
  redis.call('DEL', key) -- After which Redis allows the write even at maxmemory.
  if remaining == -1 then
    redis.call('SET', key, version)
  elseif remaining > 0 then
    redis.call('SET', key, version, 'PX', remaining)
  end
end

