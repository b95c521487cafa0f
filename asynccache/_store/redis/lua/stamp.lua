-- Reads tags' versions, making a new one where it is missing or not to be trusted.
-- versions.py has their format.
-- KEYS: tags
-- ARGV: epoch, 1 on a promoted replica, 8 random bytes, 1 to trust replicas; least lives (ms) or -1
-- Returns the versions.
local trusted = ARGV[2] == '1' and ARGV[4] == '1' and '1' or '1' .. ARGV[1]

local function stamp(key, life)
  local version = redis.pcall('GET', key)
  if type(version) == 'string' and string.sub(version, 1, 2) == '0C' then
    -- Closed by tag_sweep.lua. What is loaded meanwhile gets a version that is stored nowhere.
    return '1' .. ARGV[1] .. ARGV[3]
  elseif type(version) ~= 'string' or #version ~= 13 or not string.find(version, '^[12]') then
    version = '1' .. ARGV[1] .. ARGV[3]
    if life == '-1' then
      redis.call('SET', key, version)
    else
      redis.call('SET', key, version, 'PX', life)
    end
    return version
  end

  if string.sub(version, 1, #trusted) ~= trusted then
    local format, closed_until, identity, generation = struct.unpack('>c1I4c6I2', version)
    if format == '2' and closed_until > tonumber(redis.call('TIME')[1]) then
      version = '3' .. string.sub(ARGV[3], 1, 4) .. string.sub(version, 6)
    else
      version = '1' .. ARGV[1] .. identity .. struct.pack('>I2', (generation + 1) % 65536)
      redis.call('SET', key, version, 'KEEPTTL')
    end
  end
  if life == '-1' then
    redis.call('PERSIST', key)
  else
    local left = redis.call('PTTL', key)
    if left >= 0 and left < tonumber(life) then
      redis.call('PEXPIRE', key, life)
    end
  end
  return version
end

local versions = {}
for row = 1, #KEYS do
  versions[row] = stamp(KEYS[row], ARGV[4 + row])
end
return versions
