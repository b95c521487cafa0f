"""Dealing with the requests of one turn of the loop together."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import islice
from typing import Generic, TypeAlias, TypeVar

from asynccache._support.tasks import GROUP, Tasks, resolve

T = TypeVar("T")
U = TypeVar("U")

Request: TypeAlias = tuple[Sequence[T], asyncio.Future[list[U]]]


class Batcher(Generic[T]):
    """Passes requests to `send` in a task, or to `on_cancelled` if that task does not finish."""

    def __init__(
        self,
        tasks: Tasks,
        send: Callable[[list[T]], Awaitable[None]],
        on_cancelled: Callable[[list[T]], None],
    ) -> None:
        self._tasks = tasks
        self._send = send
        self._on_cancelled = on_cancelled
        self._open: list[T] = []
        self._room = 0

    def add(self, request: T, size: int) -> None:
        if size > self._room:
            batch: list[T] = []
            self._tasks.spawn(self._run(batch), partial(self._cancelled, batch))
            self._open, self._room = batch, GROUP
        self._open.append(request)
        self._room -= size

    async def _run(self, batch: list[T]) -> None:
        self._close(batch)
        await self._send(batch)

    def _cancelled(self, batch: list[T]) -> None:
        self._close(batch)
        self._on_cancelled(batch)

    def _close(self, batch: list[T]) -> None:
        if self._open is batch:
            self._open, self._room = [], 0


class Merger(Generic[T, U]):
    """Makes one operation of the rows that callers bring in one turn. Each gets its outcomes.

    A caller who is alone runs the operation itself, which saves it two turns.
    """

    def __init__(
        self, tasks: Tasks, work: Callable[[Sequence[T]], Awaitable[list[U]]], if_closed: U
    ) -> None:
        self._loop = tasks.loop
        self._work = work
        self._if_closed = if_closed
        self._batcher = Batcher(tasks, self._run, self._cancelled)
        self._callers = 0
        self._running: dict[asyncio.Future[None], list[Request[T, U]]] = {}

    async def run(self, rows: Sequence[T], weight: int = 0) -> list[U]:
        """Rows count as `weight` if that is more than their number."""
        self._callers += 1
        try:
            if self._callers == 1 or (weight := max(weight, len(rows))) * 2 > GROUP:
                return await self._work(rows)
            outcomes: asyncio.Future[list[U]] = self._loop.create_future()
            self._batcher.add((rows, outcomes), weight)
            return await outcomes
        finally:
            self._callers -= 1

    async def outlast_cancelled(self) -> None:
        """Wait for the operations that go on, for others, with the rows of a cancelled caller."""
        if ends := [
            end
            for end, requests in self._running.items()
            if any(outcomes.cancelled() for _, outcomes in requests)
        ]:
            await asyncio.wait(ends)

    async def _run(self, requests: list[Request[T, U]]) -> None:
        if not (requests := [each for each in requests if not each[1].done()]):
            return
        self._running[end := self._loop.create_future()] = requests
        try:
            left = iter(await self._work([row for rows, _ in requests for row in rows]))
        finally:
            del self._running[end]
            end.set_result(None)
        for rows, outcomes in requests:
            resolve(outcomes, list(islice(left, len(rows))))

    def _cancelled(self, requests: list[Request[T, U]]) -> None:
        for rows, outcomes in requests:
            resolve(outcomes, [self._if_closed] * len(rows))
