"""A cache's life across event loops, threads, forks and the interpreter's exit."""

import asyncio
import atexit
import ctypes
import os
import threading
import time
import weakref
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress

from asynccache._bloom.memory import MemoryFilters
from asynccache._bloom.redis import RedisFilters
from asynccache._bloom.store import FilterStore
from asynccache._core.atomics import Atomics
from asynccache._core.load import Loads
from asynccache._core.process import Process, Settings
from asynccache._core.reader import Reader
from asynccache._core.writer import Writer
from asynccache._keys.names import EVERYTHING
from asynccache._locks.waiting import Waiting
from asynccache._ratelimit.memory import MemoryBuckets
from asynccache._ratelimit.redis import RedisBuckets
from asynccache._ratelimit.store import BucketStore
from asynccache._redis.breaker import Breakers
from asynccache._redis.endpoint import Target
from asynccache._store.memory.backend import MemoryBackend, MemoryStore
from asynccache._store.memory.table import Table
from asynccache._store.protocols import Backend
from asynccache._store.redis.backend import RedisBackend, RedisStore
from asynccache._support.errors import CacheError
from asynccache._support.events import Observers, log
from asynccache._support.tasks import Tasks
from asynccache._support.tokens import Tokens


class Engine:
    """Everything of a cache that belongs to one event loop."""

    def __init__(self, process: Process, on_close: Callable[["Engine"], None]) -> None:
        self.loop = asyncio.get_running_loop()
        self.process = process
        self.tasks = Tasks(self.loop)
        self.store = process.backend.open(drops=process.copies is not None)
        tokens = Tokens()
        self.loads = Loads(process, self.store, self.tasks, tokens)
        self.reader = Reader(self.loads)
        self.writer = Writer(self.loads)
        self.atomics = Atomics(self.loads)
        self.waiting = Waiting(self.store, self.tasks, tokens, process.courier.retry)
        self.buckets: BucketStore
        self.filters: FilterStore
        if isinstance(store := self.store, RedisStore):
            self.buckets, self.filters = RedisBuckets(store.router), RedisFilters(store.router)
        elif isinstance(store, MemoryStore):
            self.buckets, self.filters = MemoryBuckets(store.table), MemoryFilters(store.table)
        if process.copies:
            self.store.listen()
        self._on_close = on_close
        # A loop finalizes its async generators last, after cancelling its tasks. So this closes
        # the connections when `asyncio.run` ends, once cancelled loads have freed their leases.
        self._keeper = self._close_with_the_loop()
        with suppress(StopIteration):
            self._keeper.asend(None).send(None)

    async def _close_with_the_loop(self) -> AsyncGenerator[None, None]:
        try:
            yield
        finally:
            self._on_close(self)
            self.waiting.close()
            try:
                await self.tasks.close(grace=self.process.settings.redis_timeout)
            finally:
                await self.store.aclose()

    async def aclose(self) -> None:
        if not self._keeper.ag_running:  # type: ignore[attr-defined]
            await self._keeper.aclose()


class Lifetime:
    """One configuration of a cache: its state in this process, and an engine for each loop."""

    def __init__(
        self,
        target: Target | None,
        settings: Settings,
        observers: Observers,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._target = target
        self.settings = settings
        self._observers = observers
        self._clock = clock
        self._start()
        _lifetimes.add(self)

    def _start(self) -> None:
        self.process = Process(self.settings, self._observers, self._backend, self._clock)
        self.copies = self.process.copies
        self.engines: dict[asyncio.AbstractEventLoop, Engine] = {}
        self.own_buckets = MemoryBuckets(Table(self._clock))
        """For rate limiters, while Redis is unavailable."""
        self._lock = threading.Lock()

    def _backend(self, breakers: Breakers) -> Backend:
        if self._target is None:
            return MemoryBackend(self._clock, breakers)
        given = self.settings
        return RedisBackend(
            self._target, given.namespace, given.redis_timeout, given.trust_replicas, breakers
        )

    def engine(self) -> Engine:
        loop = asyncio.get_running_loop()
        if engine := self.engines.get(loop):
            return engine
        with self._lock:
            for other in [other for other in self.engines.copy() if other.is_closed()]:
                self.engines.pop(other, None)
            engine = self.engines[loop] = Engine(self.process, self._forget)
        return engine

    def _forget(self, engine: Engine) -> None:
        if self.engines.get(engine.loop) is engine:
            del self.engines[engine.loop]
        if not (self.engines or self.process.breakers.down):  # Nothing listens for news of them.
            self.process.drop_copies([EVERYTHING])

    async def aclose(self) -> None:
        """Close the running loop's engine, and deliver what is queued or raise."""
        if engine := self.engines.get(asyncio.get_running_loop()):
            await engine.aclose()
        pending, courier = self.process.pending, self.process.courier
        if pending.debts or pending.scheduled:
            await asyncio.to_thread(self.flush)
        if not self.engines and (thread := courier.retire()):
            await asyncio.to_thread(thread.join, courier.patience)

    def retire(self) -> None:
        """Close without waiting, from any thread. What is queued is still delivered."""
        self.process.courier.retire()
        for engine in self.engines.copy().values():
            with suppress(RuntimeError):  # Its loop is closed.
                engine.loop.call_soon_threadsafe(_close_soon, engine)

    def flush(self) -> None:
        """Deliver what is queued, and what was scheduled for later, or raise."""
        self.process.drop_copies(self.process.pending.fall_due(everything=True))
        self.process.courier.flush()

    def restart_after_fork(self) -> None:
        # The parent's sockets and selector are shared with this child. Finalizing the objects that
        # wrap them, even at exit, would unregister them for the parent too, so they never are.
        inherited = (self.process, self.engines)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
        owed = list(self.process.pending.debts)
        self._start()
        if owed:
            self.process.courier.send(owed, doubt=self.settings.redis_timeout)


_lifetimes: weakref.WeakSet[Lifetime] = weakref.WeakSet()
_closing: set[asyncio.Task[None]] = set()


def _close_soon(engine: Engine) -> None:
    _closing.add(task := engine.loop.create_task(engine.aclose()))
    task.add_done_callback(_closing.discard)


def _after_fork() -> None:
    for lifetime in list(_lifetimes):
        lifetime.restart_after_fork()


@atexit.register
def _deliver_before_exit() -> None:
    for lifetime in list(_lifetimes):
        try:
            lifetime.flush()
        except CacheError as error:
            log.error("Exiting with invalidations undelivered: %s", error)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
