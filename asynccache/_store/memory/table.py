"""Expiring values and messages, shared by all loops and threads of a process."""

import asyncio
import heapq
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from asynccache._store.protocols import Listener
from asynccache._support.errors import CacheUnavailable


class Table:
    """Enter it for each operation, to make that as atomic as a script."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.now = clock
        self.outage: CacheUnavailable | None = None
        """Set by tests, to have every operation fail."""
        self._lock = threading.RLock()
        self.listeners: dict[Listener, asyncio.AbstractEventLoop] = {}
        self._rows: dict[bytes, tuple[Any, float]] = {}
        self._expiries: list[tuple[float, bytes]] = []

    def __enter__(self) -> Self:
        if self.outage:
            raise CacheUnavailable(*self.outage.args)
        self._lock.acquire()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._lock.release()

    def names(self) -> list[bytes]:
        return list(self._rows)

    def get(self, name: bytes) -> Any:
        value, until = self._rows.get(name, _ABSENT)
        return value if until > self.now() else None

    def remaining(self, name: bytes) -> float:
        return max(0.0, self._rows.get(name, _ABSENT)[1] - self.now())

    def set(self, name: bytes, value: Any, life: float) -> None:
        now = self.now()
        self._rows[name] = value, now + life
        if life != math.inf:
            heapq.heappush(self._expiries, (now + life, name))
        self._sweep(now)

    def delete(self, name: bytes) -> bool:
        return self._rows.pop(name, _ABSENT)[1] > self.now()

    def publish(self, message: bytes, name: bytes) -> None:
        for listener, loop in self.listeners.copy().items():
            with suppress(RuntimeError):  # Its loop was closed without closing the cache.
                loop.call_soon_threadsafe(listener.on_message, message, name)

    def wake_listeners(self) -> None:
        """Have every waiter look again, as it does when a subscription is lost."""
        for listener, loop in self.listeners.copy().items():
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(listener.on_subscription, False)

    def _sweep(self, now: float) -> None:
        """Free what has expired. Each write does, so memory follows the live data."""
        rows, expiries = self._rows, self._expiries
        while expiries and expiries[0][0] <= now:
            _, name = heapq.heappop(expiries)
            if name in rows and rows[name][1] <= now:
                del rows[name]
        if len(expiries) > 2 * len(rows) + 64:  # Mostly of rows that were rewritten or deleted.
            expiries[:] = [(row[1], name) for name, row in rows.items() if row[1] != math.inf]
            heapq.heapify(expiries)


_ABSENT = (None, -math.inf)
