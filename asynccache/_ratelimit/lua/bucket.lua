-- Takes tokens from a bucket that refills continuously. A bucket that is absent is full.
-- A bucket is "1" (its format), its level, and the time of that level in microseconds.
-- KEYS: bucket
-- ARGV: tokens gained a second, burst, cost
-- Returns {1 if the tokens were taken else 0, the level afterwards}.
local rate, burst, cost = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local time = redis.call('TIME')
local now, level, rewound = time[1] * 1000000 + time[2], burst, false
local bucket = redis.pcall('GET', KEYS[1])
if type(bucket) == 'string' and #bucket == 17 and string.sub(bucket, 1, 1) == '1' then
  local before, at = struct.unpack('>dd', bucket, 2)
  level = math.min(burst, before + math.max(0, now - at) * rate / 1000000)
  rewound = now < at -- The clock was set back. The bucket must not wait for it to catch up.
end

local allowed = level >= cost
if allowed then
  level = level - cost
end
if rewound or (allowed and cost > 0) then
  local until_full = math.min(math.ceil((burst - level) / rate * 1000) + 1, 2 ^ 42)
  redis.call('SET', KEYS[1], '1' .. struct.pack('>dd', level, now), 'PX', until_full)
end
return {allowed and 1 or 0, string.format('%.17g', level)}
