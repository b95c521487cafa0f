-- Makes sure that the journal exists, so that it covers a load that is about to begin.
-- KEYS: journal
-- Returns 1.
pcall(open_journal)
return timed({1})
