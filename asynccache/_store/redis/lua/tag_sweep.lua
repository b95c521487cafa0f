-- Closes one partition's copy of an implicit tag, or ends that. stamp.lua heeds both forms.
-- A tag that is closed for deletion is "0" (no version has this format), C, and the sweep's mark;
-- it is then deleted, unless another sweep has closed it. One that spares durable values is
-- distrusted instead.
-- KEYS: tag
-- ARGV: a random mark or "" to spare durable values, how long to close it for (ms) or 0 to end,
--       8 random bytes
-- Returns 1.
local found, mine = tostring(redis.pcall('GET', KEYS[1])), '0C' .. ARGV[1]
local closing, deleting = ARGV[2] ~= '0', string.sub(found, 1, 2) == '0C'

local function replace(value)
  redis.call('DEL', KEYS[1]) -- After which Redis allows the write even at maxmemory.
  redis.call('SET', KEYS[1], value, 'PX', ARGV[2])
end

if ARGV[1] ~= '' then
  if closing then
    replace(mine)
  elseif found == mine or not deleting then
    redis.call('DEL', KEYS[1])
  end
elseif not deleting then
  local version = read_version(KEYS[1])
  local closed_until = closing and redis.call('TIME')[1] + math.ceil(ARGV[2] / 1000) + 1 or 0
  if version then
    distrust(KEYS[1], version, closed_until)
  elseif closing then
    replace('2' .. struct.pack('>I4', closed_until) .. ARGV[3])
  end
end
log(KEYS)
return timed({1})
