"""Token buckets in memory."""

from asynccache._ratelimit.store import Verdict
from asynccache._store.memory.rows import Rank
from asynccache._store.memory.table import Table

_SIZE = 104
"""Of a tuple of two floats."""


class MemoryBuckets:
    def __init__(self, table: Table) -> None:
        self._table = table

    async def take(self, name: bytes, rate: float, burst: float, cost: int) -> Verdict:
        with self._table as table:
            now = table.now()
            before, at = table.get(name) or (burst, now)
            level = min(burst, before + (now - at) * rate)
            if level < cost:
                return Verdict(False, level)
            table.set(name, (level - cost, now), (burst - level + cost) / rate, Rank.DURABLE, _SIZE)
            return Verdict(True, level - cost)
