"""Background tasks that have an owner."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Sequence
from contextvars import Context
from itertools import islice
from typing import Any, TypeVar

from asynccache._support.errors import describe
from asynccache._support.events import log
from asynccache._support.timers import Alarms

T = TypeVar("T")
U = TypeVar("U")

_GROUP = 256
"""How many items are dealt with before other tasks get to run."""


class Tasks:
    """Holds the tasks of one loop, so that none is collected early or left behind."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.alarms = Alarms(loop)
        self.running: dict[asyncio.Task[Any], Callable[[], object] | None] = {}
        self._context = Context()

    def spawn(
        self,
        work: Coroutine[Any, Any, T],
        *,
        inherit: bool = False,
        on_cancelled: Callable[[], object] | None = None,
    ) -> asyncio.Task[T]:
        """Start `work`, with the caller's context variables only if it is to `inherit` them.

        `on_cancelled` is called even if it is cancelled before its first step.
        """
        task = self.loop.create_task(work, context=None if inherit else Context())
        self.running[task] = on_cancelled
        task.add_done_callback(self._finished, context=self._context)
        return task

    def _finished(self, task: asyncio.Task[Any]) -> None:
        on_cancelled = self.running.pop(task)
        if task.cancelled():
            if on_cancelled:
                on_cancelled()
        elif error := task.exception():
            log.error("A background task failed with %s", describe(error))

    async def idle(self, timeout: float | None = None) -> None:
        """Wait until no task runs, counting those that they start, or for `timeout`."""
        try:
            async with asyncio.timeout(timeout):
                while self.running:
                    await asyncio.wait(list(self.running))
        except TimeoutError:
            pass

    async def close(self, grace: float) -> None:
        """Let the tasks run for `grace`, cancel the rest, and wait for their clean-up."""
        await self.idle(grace)
        for task in self.running.copy():
            task.cancel()
        await self.idle()


def resolve(future: asyncio.Future[T], result: T) -> None:
    """Set a result, unless the future's waiter has gone."""
    if not future.done():
        future.set_result(result)


def resolve_from_any_thread(future: asyncio.Future[T], result: T) -> bool:
    """Like `resolve`, on the future's own loop. False if that loop is closed."""
    try:
        future.get_loop().call_soon_threadsafe(resolve, future, result)
    except RuntimeError:
        return False
    return True


def groups_of(items: Iterable[T]) -> Iterator[list[T]]:
    left = iter(items)
    while group := list(islice(left, _GROUP)):
        yield group


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """The items, with a turn of the loop after every few hundred."""
    for count, item in enumerate(items, 1):
        yield item
        if not count % _GROUP:
            await asyncio.sleep(0)


async def in_groups(work: Callable[[T], Coroutine[Any, Any, U]], items: Sequence[T]) -> list[U]:
    """`work` for each item, a few hundred at a time, so they batch without hogging the loop."""
    if len(items) == 1:
        return [await work(items[0])]
    results: list[U] = []
    for group in groups_of(items):
        for result in await asyncio.gather(*map(work, group), return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            results.append(result)
    return results
