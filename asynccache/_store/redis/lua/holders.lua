-- Says who is loading an entry.
-- KEYS: lease
-- Returns {the holders' tokens, or ""}.
local state, holders = read_lease(KEYS[1])
return {state and state ~= 'B' and holders or ''}
