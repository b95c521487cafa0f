-- Put before the scripts that take and release a lock.
-- A lock is "1" (its format), H if it is held or O if it is offered to a waiter, and the token.
-- Its queue holds tokens, scored by arrival. The score of one that has had its offer is negated.
-- KEYS: lock, queue
-- ARGV: wake channel, how long an offer stands (ms), size of the owner at a token's start, token
local lock, queue, token = KEYS[1], KEYS[2], ARGV[4]

-- A foreign value counts as someone's hold. A foreign queue is dropped; its waiters join again.
local state = redis.pcall('GET', lock)
if type(state) == 'table' then
  state = '?'
end
local waiting = redis.pcall('ZCARD', queue)
if type(waiting) == 'table' then
  redis.call('DEL', queue)
  waiting = 0
end

-- Whose turn it is, while the lock is free. A waiter that let its offer lapse is dead or frozen,
-- and so are the others of its owner: they leave the queue together, to cost one offer in all.
local function next_waiter()
  if waiting == 0 then
    return nil
  end
  local first = redis.call('ZRANGE', queue, 0, 0, 'WITHSCORES')
  if first[1] and first[1] ~= token and tonumber(first[2]) < 0 then
    local owner, gone = string.sub(first[1], 1, ARGV[3]), {}
    for _, waiter in ipairs(redis.call('ZRANGE', queue, 0, 999)) do
      if string.sub(waiter, 1, #owner) == owner and waiter ~= token then
        gone[#gone + 1] = waiter
      end
    end
    redis.call('ZREM', queue, unpack(gone))
    first = redis.call('ZRANGE', queue, 0, 0, 'WITHSCORES')
  end
  return first[1], first[2]
end

local function offer(waiter, score)
  redis.call('SET', lock, '1O' .. waiter, 'PX', ARGV[2])
  redis.call('ZADD', queue, -math.abs(score), waiter)
  redis.pcall('PUBLISH', ARGV[1], 'o' .. lock .. waiter)
end

