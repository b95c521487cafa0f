"""A small protocol for each concern, implemented for memory and for Redis."""
