"""The benchmarks that set asynccache beside other libraries, which `make compare` installs."""

import sys

from benchmarks.harness.command import main

SECTIONS = ("speeds", "races", "storm", "pages", "threads")
"""Each is a module of this package with a `run`."""

if __name__ == "__main__":
    sys.exit(main("make compare", SECTIONS))
