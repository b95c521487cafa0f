"""Invalidations that are owed to Redis: now, at a set time, or again after a failover."""

import heapq
import math
import threading
from collections import deque
from collections.abc import Callable, Container, Iterable, Sequence
from time import monotonic
from typing import NamedTuple

from asynccache._keys.names import EVERYTHING, Tags
from asynccache._support.events import log

MAX_PENDING = 100_000
"""Beyond this many names, they are replaced by one `clear()`."""
_RECENT_NAMES = 10_000
_RECENT_FOR = 30.0
"""Longer than a primary that is cut off from its cluster goes on taking writes, by default."""


class Debt(NamedTuple):
    ticket: int
    until: float
    """A delete sent before this monotonic time may yet be undone by a write that is in doubt."""


class Parcel(NamedTuple):
    """Everything that was owed at one moment."""

    debts: dict[bytes, Debt]
    ticket: int
    time: float


class Pending:
    """Shared by all loops and threads. Until a name is paid, this process does not read it."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.debts: dict[bytes, Debt] = {}
        self.scheduled: list[tuple[float, Sequence[bytes]]] = []
        self._recent: deque[tuple[float, bytes]] = deque(maxlen=_RECENT_NAMES)
        self._clock = clock
        self._lock = threading.RLock()
        self._ticket = 0

    def blocks(self, name: bytes, tags: Tags) -> bool:
        debts = self.debts
        return name in debts or any(tag in debts for tag in tags.names)

    def add(self, names: Iterable[bytes], doubt: float = 0.0) -> int:
        """Returns a ticket, which grows with each call."""
        with self._lock:
            self._ticket += 1
            until = monotonic() + doubt
            debts = self.debts
            for name in names:
                name = EVERYTHING if EVERYTHING in debts else name
                earlier = debts.get(name)
                debts[name] = Debt(self._ticket, max(until, earlier.until) if earlier else until)
            if len(debts) > MAX_PENDING:
                log.warning("Over %d invalidations are queued; they become a clear()", MAX_PENDING)
                latest = max(debt.until for debt in debts.values())
                self.debts = {EVERYTHING: Debt(self._ticket, latest)}
            return self._ticket

    def parcel(self) -> Parcel:
        with self._lock:
            return Parcel(self.debts.copy(), self._ticket, monotonic())

    def delivered(self, parcel: Parcel, failed: Container[bytes]) -> None:
        """Names that were added again meanwhile, or are still in doubt, stay."""
        self.remember([name for name in parcel.debts if name not in failed])
        with self._lock:
            for name, debt in parcel.debts.items():
                if (
                    self.debts.get(name) is debt
                    and debt.until <= parcel.time
                    and name not in failed
                ):
                    del self.debts[name]

    def schedule(self, names: Sequence[bytes], delay: float) -> None:
        with self._lock:
            heapq.heappush(self.scheduled, (self._clock() + delay, names))

    def next_due_in(self) -> float:
        with self._lock:
            return max(0.0, self.scheduled[0][0] - self._clock()) if self.scheduled else math.inf

    def fall_due(self, *, everything: bool = False) -> list[bytes]:
        """Turn scheduled names whose time has come into debts, and return them."""
        names: list[bytes] = []
        with self._lock:
            while self.scheduled and (everything or self.scheduled[0][0] <= self._clock()):
                names += heapq.heappop(self.scheduled)[1]
            if names:
                self.add(names)
        return names

    def remember(self, names: Iterable[bytes]) -> None:
        """Note what Redis has just confirmed, in case that primary had been deposed already."""
        now = monotonic()
        self._recent.extend([(now, name) for name in names])

    def recent(self) -> list[bytes]:
        since = monotonic() - _RECENT_FOR
        return list({name for at, name in self._recent.copy() if at > since})
