"""The invalidator's lists: what is owed to Redis, and what may have to be repeated."""

import math
import threading
import zlib
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from asynccache._keys.names import ANY_CHANGE, EVERYTHING, Tags
from asynccache._store.protocols import NO_DURABLES, Delete
from asynccache._support.clock import monotonic
from asynccache._support.events import log

MAX_PENDING = 100_000
MAX_RECENT = 10_000
_MOST_IDENTITIES = 240
"""In bytes, for each name: those of its last 30 values, or of a tag's last 40 versions."""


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
        self.overflows: list[bytes] = []
        """Names that `limit` took out, compressed. `EVERYTHING` is pending while there are any."""
        self.delivering = threading.Lock()
        """After `configure`, two threads deliver. A name sent twice could undo a later write."""
        self._lock = threading.RLock()

    def blocks(self, name: bytes, tags: Tags) -> bool:
        names = self.names
        return name in names or any(tag in names or tag == ANY_CHANGE for tag in tags.watched)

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
        """Replace too many names by one clear. True if it did.

        That spares durable values, so the user's own invalidations are kept for those.
        """
        with self._lock:
            if len(self.names) <= MAX_PENDING:
                return False
            log.warning(
                "Over %d invalidations are queued. They become one of every entry in the "
                "namespace, except durable values that were not named",
                MAX_PENDING,
            )
            if asked := [name for name, owed in self.names.items() if owed.durables is None]:
                self.overflows.append(zlib.compress(b"\n".join(asked), 1))
            self.add([(EVERYTHING, NO_DURABLES)])
            until = max(owed.until for owed in self.names.values())
            self.names = {EVERYTHING: self.names[EVERYTHING]._replace(until=until)}
            return True

    def snapshot(self) -> dict[bytes, Owed]:
        with self._lock:
            return self.names.copy()

    def delivered(self, sent: Mapping[bytes, Owed], sent_at: float) -> None:
        """Names that were added again meanwhile, or are still in doubt, stay."""
        with self._lock:
            for name, owed in sent.items():
                if self.names.get(name) is not owed or (name == EVERYTHING and self.overflows):
                    continue
                if owed.until <= sent_at:
                    del self.names[name]
                else:
                    self.names[name] = owed._replace(durables=NO_DURABLES)


def names_in(overflow: bytes) -> list[bytes]:
    return zlib.decompress(overflow).split(b"\n")


class Recent:
    """The latest changes that Redis confirmed, in case that primary had been deposed already."""

    def __init__(self) -> None:
        self._names: OrderedDict[bytes, tuple[float, bytes]] = OrderedDict()
        """Each with its time, and the identities of what the user's invalidations removed."""
        self._forgot_at = -math.inf
        self._lock = threading.RLock()

    def add(self, rows: Collection[tuple[bytes, bytes]]) -> None:
        names, now = self._names, monotonic()
        with self._lock:
            for name, identity in rows:
                earlier = names.pop(name)[1] if name in names else NO_DURABLES
                if identity not in earlier:
                    earlier = (earlier + identity)[-_MOST_IDENTITIES:]
                names[name] = now, earlier
            while len(names) > MAX_RECENT:
                self._forgot_at = names.popitem(last=False)[1][0]

    def since(self, time: float) -> list[Delete]:
        """What to repeat. If some names from that time are forgotten, it is every entry."""
        with self._lock:
            rows = [(name, identity) for name, (at, identity) in self._names.items() if at > time]
            return [(EVERYTHING, NO_DURABLES), *rows] if self._forgot_at > time else [*rows]
