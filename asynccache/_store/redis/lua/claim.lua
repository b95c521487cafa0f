-- Takes the right to load an entry, unless there is no need or someone else has it.
-- KEYS: entry, lease
-- ARGV: token, lease (ms), want (m, r or f), size of an entry's head, back-off memory (ms),
--       the head of the entry that the caller rejected
-- Returns {0, failures} if granted, {1, holder, remaining ms} if busy, {2} if the entry changed.
local want = ARGV[3]
if want ~= 'f' then
  local head = head_of(KEYS[1], ARGV[4])
  if head ~= '' and head ~= ARGV[6] then
    return {2}
  end
end

local state, holder = read_lease(KEYS[2])
local failures = 0
if state == 'B' then
  failures = tonumber(holder) or 0
  local pause = redis.call('PTTL', KEYS[2]) - ARGV[5]
  if want == 'r' and pause > 0 then
    return {1, holder, pause}
  end
elseif state and want ~= 'f' then
  local remaining = redis.call('PTTL', KEYS[2])
  if remaining >= 0 then
    if state == 'L' and want == 'm' then
      redis.call('SETRANGE', KEYS[2], 1, 'W')
    end
    return {1, holder, remaining}
  end
end
redis.call('SET', KEYS[2], (state == 'W' and '1W' or '1L') .. ARGV[1], 'PX', ARGV[2])
return {0, failures}
