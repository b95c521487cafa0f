"""The thread that probes a failed Redis, and does what is owed to it.

It has an event loop of its own, because the application's may be gone by the time that Redis is
back, or, for synchronous callers, may never have existed. It runs only while it has work.
"""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from asynccache._redis.breaker import Breakers, Health
from asynccache._store.protocols import Backend, Store
from asynccache._support.clock import monotonic
from asynccache._support.errors import CacheError, describe
from asynccache._support.events import log
from asynccache._support.own_loop import OwnLoop

Chore: TypeAlias = Callable[[Store], Awaitable[object]]

RETRY_AFTER = 0.2
_LINGER = 5.0
"""How long an idle thread keeps its connection for the next synchronous invalidation."""
_TURNS_TO_NOTICE = 5
"""A loop needs a few to notice that its connection closed while the thread rested."""
_MAX_CHORES = 10_000


class Background:
    def __init__(
        self, backend: Backend, breakers: Breakers, deliver: Chore, due_in: Callable[[], float]
    ) -> None:
        """Each round calls `deliver`, which also probes. `due_in` says how soon that has work."""
        self.chores: deque[tuple[Chore, float]] = deque(maxlen=_MAX_CHORES)
        self._backend = backend
        self._breakers = breakers
        self._deliver = deliver
        self._due_in = due_in
        self._state = threading.Condition()
        self._thread: threading.Thread | None = None
        self._woken = self._retiring = False

    def retry(self, chore: Chore, within: float) -> None:
        """Try to free a lease or lock that has been orphaned, until it runs out anyway."""
        self.chores.append((chore, monotonic() + within))
        if self._breakers.health is Health.UP and not self._retiring:
            self.wake()

    def wake(self) -> None:
        with self._state:
            self._woken, self._retiring = True, False
            self._state.notify_all()
            if self._thread is None:
                thread = threading.Thread(target=self._main, name="asynccache", daemon=True)
                thread.start()
                self._thread = thread

    def resume(self) -> None:
        """The cache is in use again after `retire`."""
        self._retiring = False

    def retire(self) -> threading.Thread | None:
        """Stop probing, and end as soon as nothing is owed. Returns the thread, to join."""
        with self._state:
            self._retiring = True
            self._state.notify_all()
            return self._thread

    def _main(self) -> None:
        going, reported = True, False
        while going:
            try:
                with asyncio.Runner(loop_factory=OwnLoop) as runner:
                    store = runner.run(self._open())
                    try:
                        while going:
                            runner.run(self._round(store))
                            going = self._rest()
                    finally:
                        runner.run(store.aclose())
            except Exception as error:  # As when the process is out of file descriptors.
                if not reported:
                    log.error("The background thread failed with %s, and retries", describe(error))
                reported = True
                time.sleep(RETRY_AFTER)

    async def _open(self) -> Store:
        return self._backend.open()

    async def _round(self, store: Store) -> None:
        for _ in range(_TURNS_TO_NOTICE):
            await asyncio.sleep(0)
        await self._deliver(store)
        if self.chores and not self._breakers.down:
            chores = [self.chores.popleft() for _ in range(len(self.chores))]
            await asyncio.gather(*(self._do(store, *chore) for chore in chores))

    async def _do(self, store: Store, chore: Chore, until: float) -> None:
        try:
            if monotonic() < until:
                await chore(store)
        except CacheError:
            self.chores.append((chore, until))

    def _rest(self) -> bool:
        """Wait for the next round, if there is to be one."""
        breakers = self._breakers
        with self._state:
            due_in, broken = self._due_in(), breakers.health is not Health.UP
            # In an outage, new invalidations do not hasten the next attempt.
            self._state.wait_for(
                lambda: (
                    (self._woken and not (broken and breakers.down))
                    or (self._retiring and due_in == math.inf)
                ),
                min(RETRY_AFTER if broken else _LINGER, due_in),
            )
            woken, self._woken = self._woken, False
            if self._due_in() != math.inf or (not self._retiring and (woken or broken)):
                return True
            if self._retiring:
                breakers.reset()
            self._thread = None
            return False
