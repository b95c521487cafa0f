"""What a connection knows about the server behind it: its clock, its role and its history."""

import math
import os
import re
from hashlib import blake2b
from time import time
from typing import Any

from asynccache._redis.clock import Reading
from asynccache._redis.timeout import SLOWEST_UPLOAD
from asynccache._support.clock import monotonic

_RESAMPLE_AFTER = 5.0
_FACTS = re.compile(rb"\n(run_id|role|master_replid2|total_net_repl_input_bytes):(\w+)")
_ONLINE_REPLICA = re.compile(rb"\nslave\d+:[^\r]*state=online")


class Server:
    def __init__(self, timeout: float) -> None:
        self.run_id = b""
        """Tells this process from every other. Empty if the server does not answer `INFO`."""
        self.epoch = os.urandom(4)
        """Changes with a restart or a promotion, either of which can undo deletions."""
        self.promoted = False
        """Its data came from an earlier primary, rather than from a file."""
        self.is_replica = False
        self.replicas = 1
        """How many are connected. Until they are counted, it must be assumed to have one."""
        self.least_replicas = 0
        """Set where a replica that has left may be about to take over."""
        self.offset = time() - monotonic()
        """What its clock shows, less `monotonic()`. Our wall clock plays no part once connected."""
        self.reading = Reading()
        """Bounds on the same, from the replies of scripts that tell the time."""
        self._clock_of: bytes | None = None
        self._timeout = timeout
        self._sampled = self._due = 0.0

    def now(self) -> float:
        return monotonic() + self.offset

    def deadline(self, size: int) -> int:
        """When, in milliseconds on its clock, a write of this size that is sent now is too late."""
        return int((self.now() + self._timeout + size / SLOWEST_UPLOAD) * 1000)

    def wants_sample(self, at: float) -> bool:
        """Whether to ask for `TIME` and `INFO` in a batch that is sent `at` this monotonic time."""
        if at < self._due:
            return False
        self._sampled, self._due = at, at + _RESAMPLE_AFTER
        return True

    def require_sample(self, max_age: float) -> None:
        """Have the next batch take a sample, if the last one is older than this."""
        self._due = min(self._due, self._sampled + max_age)

    def sampled(self, asked_at: float, clock: list[bytes], info: Any) -> None:
        info = info if isinstance(info, bytes) else b""
        facts = dict(_FACTS.findall(info))
        run_id = facts.get(b"run_id", b"")
        # The clock was read between question and answer. A first estimate takes the question, so
        # entries expire early if anything. It stands while it fits, or a stall would age them all.
        shown = int(clock[0]) + int(clock[1]) / 1e6
        earlier_estimate = self.offset if run_id == self._clock_of else math.inf
        self.offset = min(shown - asked_at, max(earlier_estimate, shown - monotonic()))
        self.run_id = self._clock_of = run_id
        self.is_replica = facts.get(b"role") == b"slave"
        self.replicas = max(self.least_replicas, len(_ONLINE_REPLICA.findall(info)))
        # The id of the history that it left at its last promotion. From Redis 7, a restart from a
        # snapshot sets it too, but then the server has never received a replication stream.
        earlier = facts.get(b"master_replid2", b"").strip(b"0")
        self.promoted = bool(earlier) and facts.get(b"total_net_repl_input_bytes") != b"0"
        self.epoch = blake2b(self.run_id + earlier, digest_size=4).digest()
        if self.is_replica:  # It has no epoch yet, and on a cluster any batch may find it promoted.
            self.epoch, self.promoted, self._due = os.urandom(4), False, 0.0
