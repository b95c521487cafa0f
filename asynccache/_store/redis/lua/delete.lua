-- Deletes tags, and entries together with their leases. Redis allows this at maxmemory.
-- KEYS: tags and entries; each tag again, and each entry's lease; each tag again, and each entry's
--       key tag
-- ARGV: wake channel, drop channel, the tag that marks a durable value; for each, "" if durable
--       values go too, or "=" and the joined identities of those that do
-- Returns for each the identity of what was there: that in a tag's version, or an entry's deadline.
local function is_durable(key, head)
  if #head < 30 then
    return false
  end
  local label = string.sub(head_of(key, 29 + struct.unpack('>I4', head, 23)), 31)
  return string.find(label, '\n' .. ARGV[3], 1, true)
end

local function goes_too(durables, identity)
  return durables == '' or string.find(durables, identity, 2, true)
end

local function delete_entry(key, lease, key_tag, durables)
  local head = head_of(key)
  local identity = string.sub(head, 1, 8)
  wake(redis.pcall('GET', lease), ARGV[1], 'r', key)
  if goes_too(durables, identity) or not is_durable(key, head) then
    redis.call('DEL', key, lease, key_tag)
  else
    redis.call('DEL', lease, key_tag)
  end
  return identity
end

local function delete_tag(key, durables)
  local version = read_version(key)
  local identity = version and string.sub(version, 6, 11) or ''
  if goes_too(durables, identity) or not version then
    redis.call('DEL', key)
  else
    distrust(key, version, 0)
  end
  return identity
end

local tags = last_keys(3)
local rows, replies = #KEYS / 2, {}
for row = 1, rows do
  local key, lease, durables = KEYS[row], KEYS[rows + row], ARGV[3 + row]
  replies[row] = key == lease and delete_tag(key, durables)
    or delete_entry(key, lease, tags[row], durables)
  publish(ARGV[2], 'd', key)
end
log(tags)
return timed(replies)
