"""How long the library's scripts keep Redis busy, by the server's SLOWLOG."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import redis

from asynccache._redis.batch import Script
from benchmarks.harness.options import Options
from benchmarks.harness.site import Site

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

    def figures(self) -> dict[str, str]:
        """The longest script, if the server was watched."""
        if not self._armed:
            return {}
        longest, name = max(self._ours, default=(0, ""))
        measured = f"{longest:.1f} ms ({name})" if name else f"under {_LOGGED_FROM_MS} ms"
        if self._longest_other:  # SLOWLOG counts wall time, also while Redis waits for a core.
            measured += f"; the slowest one-key command took {self._longest_other:.1f} ms"
        return {"longest script": measured}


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
