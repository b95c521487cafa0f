"""Expiring rows within a size limit, and the order in which they are evicted."""

import heapq
import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from asynccache._support.errors import CacheUnavailable
from asynccache._support.events import log

_ROW_SIZE = 560
"""What Python spends on a row besides its name and value, with its share of the expiry heap."""
_NAME_SIZE = 64
"""The same for each tag name that a row holds."""


class Rank(IntEnum):
    """How long a row is spared when there is no room."""

    COPY = 0
    """It can be made again, so it goes first. So does a tag that no row carries."""
    DURABLE = 1
    """It gives way only to another of its rank, and only once no copy is left."""
    PINNED = 2
    """A promise rests on it, so it is never evicted, and is stored even beyond the limit."""
    CARRIED = 3
    """A tag, which stays for as long as a row carries it."""


@dataclass(slots=True)
class _Row:
    value: Any
    until: float
    size: int
    rank: Rank
    tags: Sequence[bytes] = ()


class Rows:
    """Within a rank, the least recently used row is evicted first."""

    def __init__(self, clock: Callable[[], float], max_size: int) -> None:
        self.now = clock
        self.max_size = max_size
        self._rows: dict[bytes, _Row] = {}
        self._queues: list[OrderedDict[bytes, None]] = [OrderedDict() for _ in Rank]
        self._sizes = [0] * len(Rank)
        self._carriers: defaultdict[bytes, int] = defaultdict(int)
        self._expiries: list[tuple[float, bytes]] = []
        self._warned = False

    @property
    def size(self) -> int:
        return sum(self._sizes)

    def names(self) -> list[bytes]:
        return list(self._rows)

    def get(self, name: bytes) -> Any:
        row = self._rows.get(name)
        if row is None or row.until <= self.now():
            return None
        self._queues[row.rank].move_to_end(name)
        return row.value

    def remaining(self, name: bytes) -> float:
        row = self._rows.get(name)
        return max(0.0, row.until - self.now()) if row else 0.0

    def set(
        self,
        name: bytes,
        value: Any,
        life: float,
        rank: Rank,
        size: int = 0,
        tags: Sequence[bytes] = (),
    ) -> None:
        """Store a value of `size` bytes, or raise and leave the old one if it cannot fit."""
        self._sweep()
        size += _size_of(name) + sum(map(len, tags)) + _NAME_SIZE * len(tags)
        if rank < Rank.PINNED and size + sum(self._sizes[rank + 1 : Rank.CARRIED]) > self.max_size:
            self._evict(Rank.COPY)
            self._warn("has no room for a value")
            raise CacheUnavailable(f"memory:// has no room for {size:,} bytes. {self._advice()}")
        self._insert(name, _Row(value, self.now() + life, size, rank, tags))
        self._evict(Rank.COPY)
        if rank is Rank.DURABLE and self._evict(Rank.DURABLE):
            self._warn("is evicting durable values, filters or rate limiters' buckets")

    def set_tag(self, name: bytes, version: bytes, life: float) -> None:
        """This evicts nothing, so that a row's new tags are all still there when it is stored."""
        self._sweep()
        rank = Rank.CARRIED if name in self._carriers else Rank.COPY
        self._insert(name, _Row(version, self.now() + life, _size_of(name) + len(version), rank))

    def delete(self, name: bytes) -> None:
        if row := self._rows.pop(name, None):
            self._dequeue(name, row)
            for tag in row.tags:
                self._carriers[tag] -= 1
                if not self._carriers[tag]:
                    del self._carriers[tag]
                    self._rerank(tag, Rank.COPY)

    def _insert(self, name: bytes, row: _Row) -> None:
        for tag in row.tags:
            self._carriers[tag] += 1
            if self._carriers[tag] == 1:
                self._rerank(tag, Rank.CARRIED)
        self.delete(name)
        self._rows[name] = row
        self._enqueue(name, row)
        if row.until != math.inf:
            heapq.heappush(self._expiries, (row.until, name))

    def _rerank(self, name: bytes, rank: Rank) -> None:
        """Make a row the first to go of another rank."""
        if row := self._rows.get(name):
            self._dequeue(name, row)
            row.rank = rank
            self._enqueue(name, row)
            self._queues[rank].move_to_end(name, last=False)

    def _enqueue(self, name: bytes, row: _Row) -> None:
        self._queues[row.rank][name] = None
        self._sizes[row.rank] += row.size

    def _dequeue(self, name: bytes, row: _Row) -> None:
        del self._queues[row.rank][name]
        self._sizes[row.rank] -= row.size

    def _evict(self, rank: Rank) -> bool:
        """Evict rows of a rank, and the tags that they leave, until all fits. True if any went."""
        copies, queue, evicted = self._queues[Rank.COPY], self._queues[rank], False
        while self.size > self.max_size and (copies or queue):
            self.delete(next(iter(copies or queue)))
            evicted = True
        return evicted

    def _sweep(self) -> None:
        """Free what has expired. Each write does, so memory follows the live data."""
        rows, expiries, now = self._rows, self._expiries, self.now()
        while expiries and expiries[0][0] <= now:
            _, name = heapq.heappop(expiries)
            if name in rows and rows[name].until <= now:
                self.delete(name)
        if len(expiries) > 2 * len(rows) + 64:  # Mostly of rows that were rewritten or deleted.
            expiries[:] = [(row.until, name) for name, row in rows.items() if row.until != math.inf]
            heapq.heapify(expiries)

    def _warn(self, trouble: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning("memory:// %s. %s", trouble, self._advice())

    def _advice(self) -> str:
        return f"Its limit is {self.max_size:,} bytes: raise it, as in memory://?max_size=1GiB"


def _size_of(name: bytes) -> int:
    return _ROW_SIZE + 2 * len(name)  # The heap also holds the names of rows that are gone.
