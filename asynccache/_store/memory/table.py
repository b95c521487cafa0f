"""Rows and messages, shared by all loops and threads of a process."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from asynccache._store.memory.rows import Rows
from asynccache._store.protocols import Listener
from asynccache._support.errors import CacheUnavailable


class Table(Rows):
    """Enter it for each operation, to make that as atomic as a script."""

    def __init__(self, clock: Callable[[], float], max_size: int) -> None:
        super().__init__(clock, max_size)
        self.outage: CacheUnavailable | None = None
        """Set by tests, to have every operation fail."""
        self._lock = threading.RLock()
        self.listeners: dict[Listener, asyncio.AbstractEventLoop] = {}

    def __enter__(self) -> Self:
        if self.outage:
            raise CacheUnavailable(*self.outage.args)
        self._lock.acquire()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._lock.release()

    def publish(self, message: bytes, name: bytes) -> None:
        for listener, loop in self.listeners.copy().items():
            with suppress(RuntimeError):  # Its loop was closed without closing the cache.
                loop.call_soon_threadsafe(listener.on_message, message, name)

    def wake_listeners(self) -> None:
        """Have every waiter look again, as it does when a subscription is lost."""
        for listener, loop in self.listeners.copy().items():
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(listener.on_subscription, False)
