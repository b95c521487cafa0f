"""Keeps a lock's lease alive while its holder works."""

import asyncio
from collections.abc import Awaitable, Callable

from asynccache._support.errors import CacheError
from asynccache._support.tasks import Tasks
from asynccache._support.timers import GRAIN


class Watchdog:
    """Renews at each third of the lease, and calls `on_lost` once if the lease is gone.

    It is gone when `renew` returns False, or when no renewal is confirmed by the time it would
    run out. That time counts from `since`. To keep it from being later than the server's, pass the
    loop time before the lease was asked for.
    """

    def __init__(
        self,
        tasks: Tasks,
        lease: float,
        since: float,
        renew: Callable[[], Awaitable[bool]],
        on_lost: Callable[[], None],
    ) -> None:
        self._tasks = tasks
        self._lease = lease
        self._renew = renew
        self._on_lost = on_lost
        self.deadline = since + lease
        # Most holders are done before the first renewal, and never pay for a task.
        self._slot = tasks.timers.set(since + lease / 3 - GRAIN, self._start)
        self._task: asyncio.Task[None] | None = None

    def stop(self) -> None:
        self._tasks.timers.cancel(self._slot, self._start)
        if self._task:
            self._task.cancel()

    def _start(self) -> None:
        self._task = self._tasks.spawn(self._run())

    async def _run(self) -> None:
        loop = self._tasks.loop
        while True:
            asked = loop.time()
            try:
                async with asyncio.timeout_at(self.deadline):
                    if not await self._renew():
                        break
            except TimeoutError:
                break
            except CacheError:
                if loop.time() >= self.deadline:
                    break
                await asyncio.sleep(min(self._lease / 10, self.deadline - loop.time()))
            else:
                self.deadline = asked + self._lease
                await asyncio.sleep(asked + self._lease / 3 - loop.time())
        self._on_lost()
