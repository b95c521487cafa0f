"""The invalidator's lists: what is owed to Redis, and what may have to be repeated."""

import math
import threading
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from asynccache._keys.names import EVERYTHING, Tags
from asynccache._store.protocols import NO_DURABLES, Delete
from asynccache._support.clock import monotonic
from asynccache._support.events import log

MAX_PENDING = 100_000
MAX_RECENT = 10_000


class Owed(NamedTuple):
    ticket: int
    durables: bytes | None
    """Which durable values go too, as in `Delete`."""
    until: float
    """A delete that is sent before this time may yet be undone by a write that is in doubt."""


class Pending:
    """Invalidations that Redis has not confirmed. This process does not read those entries."""

    def __init__(self) -> None:
        self.names: dict[bytes, Owed] = {}
        self.ticket = 0
        """Grows with each `add`."""
        self._lock = threading.RLock()

    def blocks(self, name: bytes, tags: Tags) -> bool:
        names = self.names
        return name in names or any(tag in names for tag in tags.names)

    def blocked(self, entries: Mapping[bytes, Tags]) -> Collection[bytes]:
        if not self.names:
            return ()
        return {name for name, tags in entries.items() if self.blocks(name, tags)}

    def add(self, rows: Iterable[Delete], doubt: float = 0.0) -> int:
        with self._lock:
            self.ticket += 1
            until = monotonic() + doubt
            for name, durables in rows:
                owed = Owed(self.ticket, durables, until)
                if earlier := self.names.get(name):
                    if earlier.durables is None or durables == NO_DURABLES:
                        durables = earlier.durables
                    owed = Owed(self.ticket, durables, max(until, earlier.until))
                self.names[name] = owed
            return self.ticket

    def limit(self) -> bool:
        """Replace too many names by one clear. True if it did."""
        with self._lock:
            if len(self.names) <= MAX_PENDING:
                return False
            log.warning(
                "Over %d invalidations are queued. They become one of every entry in the "
                "namespace, except durable values",
                MAX_PENDING,
            )
            self.add([(EVERYTHING, NO_DURABLES)])
            until = max(owed.until for owed in self.names.values())
            self.names = {EVERYTHING: self.names[EVERYTHING]._replace(until=until)}
            return True

    def snapshot(self) -> tuple[dict[bytes, Owed], int]:
        with self._lock:
            return self.names.copy(), self.ticket

    def delivered(self, sent: Mapping[bytes, Owed], sent_at: float) -> None:
        """Names that were added again meanwhile, or are still in doubt, stay."""
        with self._lock:
            for name, owed in sent.items():
                if self.names.get(name) is not owed:
                    continue
                if owed.until <= sent_at:
                    del self.names[name]
                else:
                    self.names[name] = owed._replace(durables=NO_DURABLES)


class Recent:
    """The latest changes that Redis confirmed, in case that primary had been deposed already."""

    def __init__(self) -> None:
        self._names: OrderedDict[bytes, tuple[float, bytes]] = OrderedDict()
        """Each with its time, and the identity of what the user's invalidation removed."""
        self._forgot_at = -math.inf
        self._lock = threading.RLock()

    def add(self, rows: Collection[tuple[bytes, bytes]]) -> None:
        names, now = self._names, monotonic()
        with self._lock:
            for name, identity in rows:
                earlier = names.pop(name, None)
                names[name] = now, identity or (earlier[1] if earlier else NO_DURABLES)
            while len(names) > MAX_RECENT:
                self._forgot_at = names.popitem(last=False)[1][0]

    def since(self, time: float) -> list[Delete]:
        """What to repeat. If some names from that time are forgotten, it is every entry."""
        with self._lock:
            rows = [(name, identity) for name, (at, identity) in self._names.items() if at > time]
            return [(EVERYTHING, NO_DURABLES), *rows] if self._forgot_at > time else [*rows]
