"""For an application's tests: its cache in memory, with a clock and an outage switch."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from asynccache._api.cache import Cache
from asynccache._api.lifetime import Lifetime
from asynccache._core.settings import Settings
from asynccache._store.memory.backend import MemoryBackend
from asynccache._support import checks
from asynccache._support.blocking import Face, handed_over
from asynccache._support.checks import Duration
from asynccache._support.clock import monotonic
from asynccache._support.errors import CacheUnavailable
from asynccache._support.events import Observers
from asynccache._support.loop_thread import own

__all__ = ["Sandbox", "SyncSandbox", "fixture", "sandbox"]


class Sandbox:
    """Controls a cache that `sandbox` or `fixture` has pointed at a fresh `memory://`."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self._ahead = 0.0

    @property
    def sync(self) -> "SyncSandbox":
        """For tests that are plain functions."""
        return SyncSandbox(self)

    def advance(self, seconds: Duration) -> None:
        """Let time pass for entries, local copies, leases, rate limiters and delayed deletes.

        The event loop's clock is not moved, so timeouts and renewals still take real time.
        """
        self._ahead += checks.seconds("seconds", seconds, zero=True)
        invalidator = self.cache._lifetime.invalidator
        invalidator.queue_due(invalidator.clock())
        if invalidator.pending.names:
            invalidator.background.wake()
        self._backend.table.wake_listeners()

    async def settle(self) -> None:
        """Wait for background refreshes, this loop's rebuilds and queued invalidations."""
        lifetime = self.cache._lifetime
        await lifetime.engine().idle()
        if not own.is_current and own.loop and (engine := lifetime.engines.get(own.loop)):
            await own.visit(engine.idle)
        if not self._backend.table.outage:
            await asyncio.to_thread(lifetime.invalidator.flush)

    @contextmanager
    def outage(self) -> Iterator[None]:
        """In this block the store is unreachable. Afterwards it is back, with its data."""
        backend = self._backend
        if backend.table.outage:
            yield
            return
        backend.table.outage = CacheUnavailable("The outage is simulated")
        backend.breaker.failed(backend.table.outage)
        backend.table.wake_listeners()
        if local := self.cache._lifetime.local:
            local.hold(None)
        try:
            yield
        finally:
            if local:
                local.hold(math.inf)
            backend.table.outage = None
            backend.breaker.probed(None)
            self.cache._lifetime.invalidator.flush()

    @property
    def _backend(self) -> MemoryBackend:
        backend = self.cache._lifetime.backend
        assert isinstance(backend, MemoryBackend), "the sandbox has ended"
        return backend

    def _lifetime(self, target: object, settings: Settings, observers: Observers) -> Lifetime:
        return Lifetime(None, settings, observers, lambda: monotonic() + self._ahead)


class SyncSandbox(Face[Sandbox]):
    """A sandbox's async method, blocking."""

    settle = handed_over(Sandbox.settle)


@contextmanager
def sandbox(cache: Cache) -> Iterator[Sandbox]:
    """Point `cache` at an empty `memory://` with zeroed stats, and put it back afterwards.

    If the application calls `configure` meanwhile, its options apply and its URL does not.
    """
    if not isinstance(cache, Cache):
        raise TypeError(f"cache must be the application's Cache, not {type(cache).__name__}")
    controls, before = Sandbox(cache), vars(cache).copy()
    cache._retire, cache._new_lifetime = None, controls._lifetime
    cache._observers.reset()
    try:
        cache.configure("memory://")
        yield controls
    finally:
        if cache._retire:
            cache._retire()
        vars(cache).clear()
        vars(cache).update(before)


def fixture(cache: Cache, *, autouse: bool = True) -> Any:
    """A pytest fixture that gives each test a `sandbox`. Assign it to a name in `conftest.py`."""
    import pytest

    @pytest.fixture(autouse=autouse)
    def cache_sandbox() -> Iterator[Sandbox]:
        with sandbox(cache) as controls:
            yield controls

    return cache_sandbox
