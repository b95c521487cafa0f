"""Reading, loading, writing and invalidating entries. Start with `fetch.py`."""
