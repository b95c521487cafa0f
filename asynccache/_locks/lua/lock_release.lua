-- Gives up a lock, an offer or a place in the queue, and offers a free lock to the next waiter.
-- KEYS and ARGV: those of locks.lua
-- Returns 1 if the token held the lock, else 0.
local held = state == '1H' .. token
if not held then
  redis.call('ZREM', queue, token)
  if state and state ~= '1O' .. token then
    return 0
  end
end
redis.call('DEL', lock)
local waiter, score = next_waiter()
if waiter then
  offer(waiter, score)
end
return held and 1 or 0
