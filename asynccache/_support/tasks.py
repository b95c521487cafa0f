"""Background tasks that have an owner, and long jobs that let other tasks run."""

import asyncio
import types
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Sequence,
)
from contextvars import Context
from inspect import isawaitable
from itertools import islice
from typing import Any, TypeVar

from asynccache._support.errors import describe
from asynccache._support.events import log
from asynccache._support.timers import Timers

T = TypeVar("T")
U = TypeVar("U")

GROUP = 128
"""How many names go into one script. Redis serves nobody else while a script runs."""
TURN = 8 * GROUP
"""How many names are dealt with before other tasks get to run."""


@types.coroutine
def _pause() -> Generator[None, None, None]:
    yield


class Tasks:
    """Holds the tasks of one loop, so that none is collected early or left behind."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.timers = Timers(loop)
        self.running: dict[object, tuple[asyncio.Task[Any], Callable[[], object] | None]] = {}

    def spawn(
        self,
        work: Coroutine[Any, Any, T],
        on_cancelled: Callable[[], object] | None = None,
        context: Context | None = None,
    ) -> asyncio.Task[T]:
        """Start `work` in the next turn, by default with no context variables.

        `on_cancelled` is called if the task fails or is cancelled, even before its first step.
        """
        # Entering the `try` now does what a done callback would, and saves a step of the loop.
        (owned := self._own(work)).send(None)
        # Not through the loop's factory: an eager task would run inside its starter's own work.
        task = asyncio.Task(
            owned, loop=self.loop, context=Context() if context is None else context
        )
        self.running[work] = task, on_cancelled
        return task

    async def _own(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            await _pause()
            return await work
        except (asyncio.CancelledError, Exception) as error:
            if isinstance(error, Exception):
                log.error("A background task failed with %s", describe(error))
            if work in self.running and (on_cancelled := self.running[work][1]):
                on_cancelled()
            raise
        finally:
            self.running.pop(work, None)
            work.close()

    async def idle(self) -> None:
        """Wait until no task runs, counting those that they start."""
        while self.running:
            await asyncio.wait(self.all())

    def all(self) -> list[asyncio.Task[Any]]:
        return [task for task, _ in self.running.values()]

    def abandon(self) -> None:
        """The loop will not run again, so count the tasks as cancelled."""
        while self.running:
            if on_cancelled := self.running.popitem()[1][1]:
                on_cancelled()


def resolve(future: asyncio.Future[T], result: T) -> None:
    """Set a result, unless the future's waiter has gone."""
    if not future.done():
        future.set_result(result)


async def awaited(result: T | Awaitable[T]) -> T:
    """The result of a user's function that may be plain or async."""
    return await result if isawaitable(result) else result


def next_turn() -> Awaitable[None]:
    return asyncio.sleep(0)


async def in_turns(items: Iterable[T]) -> AsyncIterator[list[T]]:
    """The items in groups, with a turn of the loop between one group and the next."""
    left = iter(items)
    while group := list(islice(left, TURN)):
        yield group
        if len(group) == TURN:
            await next_turn()


async def in_groups(
    work: Callable[[Sequence[T]], Awaitable[list[U]]], items: Sequence[T], size: int = GROUP
) -> list[U]:
    """The joined results of `work` on groups of the items.

    Several groups are under way at once, so Redis works on one while the next is packed.
    """
    if len(items) <= size:
        return await work(items) if items else []
    results: list[U] = []
    for first in range(0, len(items), TURN):
        starts = range(first, min(first + TURN, len(items)), size)
        for part in await asyncio.gather(*(work(items[at : at + size]) for at in starts)):
            results += part
    return results
