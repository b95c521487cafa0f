-- Adds to an entry that holds an integer, keeps its expiry, and revokes its lease.
-- It follows the entry format in entry.py, of which it changes the checksum and the payload.
-- KEYS: entry, lease
-- ARGV: deadline (ms), wake channel, drop channel, amount, the stamp that the caller found valid
-- Returns {1, total}; or, with nothing changed, {-1, 0} if the sender has given up, and {0, 0}
-- unless there is a fresh integer with that stamp and the total is exact.

-- The CRC-32 of data whose end changes from `old` to `new`. It runs backwards over the old end
-- and forwards over the new one, so its cost does not grow with the entry's tags.
local function amend_crc32(checksum, old, new)
  local crc, polynomial = bit.bnot(checksum), 0xEDB88320
  for index = #old, 1, -1 do
    for _ = 1, 8 do
      local odd = bit.rshift(crc, 31)
      crc = bit.bor(bit.lshift(bit.bxor(crc, bit.band(polynomial, -odd)), 1), odd)
    end
    crc = bit.bxor(crc, string.byte(old, index))
  end
  for index = 1, #new do
    crc = bit.bxor(crc, string.byte(new, index))
    for _ = 1, 8 do
      crc = bit.bxor(bit.rshift(crc, 1), bit.band(polynomial, -bit.band(crc, 1)))
    end
  end
  return bit.bnot(crc) % 2 ^ 32
end

local now, stamp = now_ms(), ARGV[5]
if now > tonumber(ARGV[1]) then
  return {-1, 0}
end
local entry = head_of(KEYS[1], 30 + #stamp + 20)
local digits = string.match(entry, '^%-?%d+$', 31 + #stamp)
if not digits or string.sub(entry, 31, 30 + #stamp) ~= stamp then
  return {0, 0}
end
local fresh_until, checksum, version, encoding = struct.unpack('>dI4BB', entry)
local total = digits + ARGV[4]
local exact = math.max(math.abs(digits), math.abs(total)) < 2 ^ 53
if fresh_until <= now or version ~= 1 or encoding ~= 0 or not exact then
  return {0, 0}
end
local payload = string.format('%.0f', total)
local head = struct.pack('>dI4', fresh_until, amend_crc32(checksum, digits, payload))
redis.call('SET', KEYS[1], head .. string.sub(entry, 13, 30 + #stamp) .. payload, 'KEEPTTL')
end_lease(KEYS[2], read_lease(KEYS[2]), ARGV[2], 's', KEYS[1])
publish(ARGV[3], 'd', KEYS[1])
return {1, total}
