"""The benchmarks of `make bench`."""

import sys

from benchmarks.harness.command import main

USUAL = (
    *("storm", "trouble", "hits", "surge", "paths", "overhead", "penetration", "expiry"),
    *("outage", "locks", "scripts", "batches", "values", "staleness", "tenants", "capture"),
    *("operations", "writes"),
)
"""Each is a module of this package with a `run`."""

if __name__ == "__main__":
    sys.exit(main("make bench", [*USUAL, "replay"]))
