"""Errors, events, option checks, timers and tasks, which every other layer uses."""
