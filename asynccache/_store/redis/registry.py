"""The registry of local tiers that hold a read lease. `lua/tiers.lua` has its format.

A cluster has three, far apart. A tier needs its lease in all, and a writer any one of them, so a
dead shard costs local hits and fails no invalidation.
"""

import math
from dataclasses import dataclass, field
from typing import Any

from asynccache._keys.names import TIERS
from asynccache._redis.batch import Script, Words
from asynccache._redis.partitions import PARTITIONS, name_in
from asynccache._redis.router import Router
from asynccache._store.protocols import READ_LEASE
from asynccache._store.redis.jobs import Job, Jobs
from asynccache._store.redis.scripts import millis, script
from asynccache._support.clock import monotonic

NOTICE = 0.2
"""A new holder takes no copy for this long. So a writer that has found no holder need not ask
again for each change."""
DRIFT = 0.99
"""The share of a time that is used, where another machine's clock measures it too."""

_CLOCK_JUMP = b"clock"


@dataclass
class KnownTiers:
    """What a process has learnt from the registries."""

    own: bytes = b""
    """Its own holder, which it need not wait for."""
    identities: dict[int, bytes] = field(default_factory=dict)
    """Of each registry that had other holders. If that one is lost, their leases still run."""
    alone_until: float = -math.inf
    """No other process can take a copy before this."""


def registry_script(name: str) -> Script:
    return script(__name__, "tiers", name, preamble=lambda server, _: (server.epoch,), timed=True)


class Registry:
    def __init__(self, router: Router, jobs: Jobs, known: KnownTiers) -> None:
        self.homes = [PARTITIONS * sixths // 6 for sixths in (1, 3, 5)] if jobs.clustered else [0]
        """The partition of each."""
        self.known = known
        self.run = jobs.run
        self._router = router

    def job(self, script: Script, home: int, own: bytes, *args: bytes | int) -> Job:
        common: Words = millis(READ_LEASE), own, self.known.identities.get(home, b""), *args
        return Job(script, [[TIERS]], common, [], (), [home])

    def learn(self, home: int, asked_at: float, row: list[Any]) -> dict[bytes, float]:
        """Take in a script's answer. Returns when each other holder's lease ends at the latest."""
        known, now = self.known, monotonic()
        ends = {it: now + left / 1000 for it, left in zip(row[1::2], row[2::2], strict=True)}
        if home in known.identities:  # A clock that jumps ahead ends leases that still run.
            steady_since = self._router.server_of(name_in(home)).reading.steady_since
            if (until := steady_since + READ_LEASE) > now:
                ends[_CLOCK_JUMP] = until
        if ends:
            known.identities[home] = row[0]
        else:
            known.identities.pop(home, None)
            known.alone_until = max(known.alone_until, asked_at + NOTICE * DRIFT)
        return ends
