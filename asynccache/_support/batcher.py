"""Dealing with the requests of one turn of the loop together."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Generic, TypeVar

from asynccache._support.tasks import GROUP, Tasks

T = TypeVar("T")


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
