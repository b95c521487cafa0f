"""How long the library's scripts keep Redis busy, by the server's SLOWLOG."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import redis

from asynccache._redis.batch import Script
from benchmarks.harness.options import Options
from benchmarks.harness.report import Target
from benchmarks.harness.site import Site

LIMIT_MS = 5
_LOGGED_FROM_MS = 1
_MAX_ENTRIES = 100_000


class ScriptTimes:
    """Only for a server that the benchmark started, since it changes the server's settings.

    A restart clears both the settings and the log: `collect` before it, and `arm` after it.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self._armed = False
        self._ours: list[tuple[float, str]] = []
        self._longest_other = 0.0

    def arm(self) -> None:
        with redis.Redis.from_url(self._url) as client:
            client.config_set("slowlog-log-slower-than", _LOGGED_FROM_MS * 1000)
            client.config_set("slowlog-max-len", _MAX_ENTRIES)
        self._armed = True

    def collect(self) -> None:
        with redis.Redis.from_url(self._url) as client:
            entries = client.slowlog_get(_MAX_ENTRIES)
            client.slowlog_reset()
        starts = _command_starts()
        for entry in entries:
            command, took = entry["command"], entry["duration"] / 1000
            if name := next((n for start, n in starts.items() if command.startswith(start)), None):
                self._ours.append((took, name))
            elif command.startswith((b"GET ", b"SET ", b"TIME", b"ZCARD ", b"PTTL ")):
                self._longest_other = max(self._longest_other, took)

    def targets(self) -> list[Target]:
        """The verdict, or none if nothing was watched."""
        if not self._armed:
            return []
        longest, name = max(self._ours, default=(0, ""))
        over = sum(took > LIMIT_MS for took, _ in self._ours)
        measured = (
            f"longest {longest:.1f} ms ({name})" if name else f"all under {_LOGGED_FROM_MS} ms"
        )
        if over:  # SLOWLOG counts wall time, also while the system runs another process.
            measured += f", {over:,} over; the slowest one-key command took "
            measured += f"{self._longest_other:.1f} ms" if self._longest_other else "under 1 ms"
        return [Target(f"no script of ours runs longer than {LIMIT_MS} ms", measured, not over)]


@contextmanager
def timing_scripts(site: Site, options: Options) -> Iterator[ScriptTimes]:
    """Watch the site's server during the block. One that was given by URL is left alone."""
    times = ScriptTimes(site.address.url)
    if ours := options.redis_url is None:
        times.arm()
    yield times
    if ours:
        times.collect()


def _command_starts() -> dict[bytes, str]:
    """How a call of each script begins in the log, which cuts long arguments short."""
    starts = {}
    for module in [module for module in sys.modules if module.startswith("asynccache._")]:
        for name, value in vars(sys.modules[module]).items():
            if isinstance(value, Script):
                starts[b"EVALSHA " + value.sha] = f"{module.split('.')[1]}{name}".strip("_").lower()
                starts[b"EVAL " + value.source[:100]] = "one that was sent whole"
    return starts
