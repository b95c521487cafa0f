-- Reads a tag's token, making a new one if it is missing or not to be trusted.
-- A token is 13 bytes: "1" (its format), the epoch of the server that made it, 8 random bytes.
-- KEYS: tag
-- ARGV: epoch, 1 on a promoted replica, random bytes, 1 to trust replicas, least life (ms) or -1
-- Returns the token.
local token = redis.pcall('GET', KEYS[1])
local prefix = ARGV[2] == '1' and ARGV[4] == '1' and '1' or '1' .. ARGV[1]
local endless = ARGV[5] == '-1'

if type(token) ~= 'string' or #token ~= 13 or string.sub(token, 1, #prefix) ~= prefix then
  token = '1' .. ARGV[1] .. ARGV[3]
  if endless then
    redis.call('SET', KEYS[1], token)
  else
    redis.call('SET', KEYS[1], token, 'PX', ARGV[5])
  end
elseif endless then
  redis.call('PERSIST', KEYS[1])
else
  local left = redis.call('PTTL', KEYS[1])
  if left >= 0 and left < tonumber(ARGV[5]) then
    redis.call('PEXPIRE', KEYS[1], ARGV[5])
  end
end
return token
