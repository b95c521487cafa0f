-- Put before stamp.lua on a cluster. A closed tag gives a token that is stored nowhere, so that
-- whatever is loaded meanwhile is valid for no reader. See tag_sweep.lua.
if string.sub(tostring(redis.pcall('GET', KEYS[1])), 1, 2) == '0C' then
  return '1' .. ARGV[1] .. ARGV[3]
end

