"""`memory://`: a store that is private to one `Cache` in one process."""

import asyncio
from collections.abc import Callable

from asynccache._redis.breaker import SOLE, Breakers
from asynccache._store.memory.entries import MemoryEntries, MemoryLeases
from asynccache._store.memory.journal import MemoryJournal
from asynccache._store.memory.table import Table
from asynccache._store.protocols import Listener, Tier
from asynccache._support.events import Check


class MemoryBackend:
    deposed_for = 0.0

    def __init__(self, clock: Callable[[], float], breakers: Breakers, max_size: int) -> None:
        self.table = Table(clock, max_size)
        self.journal = MemoryJournal(self.table)
        self.breaker = breakers.shards[SOLE]

    def open(self) -> "MemoryStore":
        return MemoryStore(self)


class MemoryStore:
    def __init__(self, backend: MemoryBackend) -> None:
        self.table = table = backend.table
        self._breaker = backend.breaker
        self._listening = False
        self.listeners: list[Listener] = []
        self.entries = MemoryEntries(table, backend.journal)
        self.journal = backend.journal
        self.leases = MemoryLeases(table)

    def listen(self) -> None:
        if not self._listening:
            self._listening = True
            self.table.listeners |= dict.fromkeys(self.listeners, asyncio.get_running_loop())
            for listener in self.listeners:
                listener.on_subscription(True)

    async def follow(self, tier: Tier) -> None:
        """No other process can change anything."""

    async def probe(self) -> None:
        self._breaker.probed(self.table.outage)

    async def examine(self) -> list[Check]:
        used = f"holds {self.table.size:,} of at most {self.table.max_size:,} bytes"
        return [Check("connection", "warning", f"memory:// is private to each process, and {used}")]

    def shut_down(self) -> None:
        for listener in self.listeners:
            self.table.listeners.pop(listener, None)

    async def aclose(self) -> None:
        self.shut_down()
