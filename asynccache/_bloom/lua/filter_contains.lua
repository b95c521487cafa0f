-- Looks items up.
-- KEYS: filter
-- ARGV, after those of filters.lua: hashes
-- Returns a digit for each item, 1 for "maybe"; or nil if there is no filter to trust.
local filter = open_filter(KEYS[1])
if filter then
  local digits = {}
  for from = 1, #ARGV[3], HASH do
    digits[#digits + 1] = contains(filter, ARGV[3], from) and '1' or '0'
  end
  return table.concat(digits)
end
