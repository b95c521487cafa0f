"""Rate limiters: a token bucket for each client."""
