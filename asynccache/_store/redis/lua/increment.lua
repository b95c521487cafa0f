-- Adds to an entry that holds an integer, keeps its expiry, and revokes its lease.
-- Such an entry is a deadline, a checksum, a prefix and digits: see entry.py.
-- KEYS: entry, lease, the entry's key tag
-- ARGV: deadline (ms), wake channel, drop channel, amount, the prefix that the caller found valid,
--       the prefix to write, and its CRC-32
-- Returns {1, total}; or, with nothing changed, {-1, 0} if the sender has given up, and {0, 0}
-- unless there is a fresh integer with that prefix and the total is exact.
local function continue_crc32(checksum, data)
  local crc = bit.bnot(checksum)
  for index = 1, #data do
    crc = bit.bxor(crc, string.byte(data, index))
    for _ = 1, 8 do
      crc = bit.bxor(bit.rshift(crc, 1), bit.band(0xEDB88320, -bit.band(crc, 1)))
    end
  end
  return bit.bnot(crc) % 2 ^ 32
end

local now, prefix = now_ms(), ARGV[5]
if now > tonumber(ARGV[1]) then
  return timed({{-1, 0}})
end
local entry = head_of(KEYS[1], 12 + #prefix + 20)
local digits = string.match(entry, '^%-?%d+$', 13 + #prefix)
if not digits or string.sub(entry, 13, 12 + #prefix) ~= prefix then
  return timed({{0, 0}})
end
local fresh_until, total = struct.unpack('>d', entry), digits + ARGV[4]
if fresh_until <= now or math.max(math.abs(digits), math.abs(total)) >= 2 ^ 53 then
  return timed({{0, 0}})
end
digits = string.format('%.0f', total)
local head = struct.pack('>dI4', fresh_until, continue_crc32(tonumber(ARGV[7]), digits))
redis.call('SET', KEYS[1], head .. ARGV[6] .. digits, 'KEEPTTL')
wake(redis.pcall('GET', KEYS[2]), ARGV[2], 's', KEYS[1])
redis.call('DEL', KEYS[2], KEYS[3])
log({KEYS[3]})
publish(ARGV[3], 'd', KEYS[1])
return timed({{1, total}})
