"""Talking to Redis: pipelining, timeouts, breakers, messages, and finding the right server.

A `Router` sends each operation to a `Pipeline`, which is one connection to one primary.
"""
