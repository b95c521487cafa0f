"""Bloom filters that all processes share."""
