"""Timers for deadlines that are nearly always cancelled. Many share one timer of the loop."""

import asyncio
from collections.abc import Callable
from contextvars import Context

GRAIN = 0.01
"""An alarm rings up to this many seconds late, together with others."""


class Bell:
    """The alarms that ring at one moment."""

    __slots__ = ("_bells", "_callbacks", "_tick", "_timer")

    def __init__(
        self, loop: asyncio.AbstractEventLoop, bells: dict[int, "Bell"], tick: int
    ) -> None:
        self._bells = bells
        self._tick = tick
        self._callbacks: dict[Callable[[], object], None] = {}
        self._timer = loop.call_at(tick * GRAIN, self._ring, context=Context())

    def cancel(self, callback: Callable[[], object]) -> None:
        self._callbacks.pop(callback, None)
        if not self._callbacks and self._bells.get(self._tick) is self:
            del self._bells[self._tick]
            self._timer.cancel()

    def _ring(self) -> None:
        del self._bells[self._tick]
        for callback in list(self._callbacks):
            if callback in self._callbacks:
                callback()


class Alarms:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._bells: dict[int, Bell] = {}

    def set(self, when: float, callback: Callable[[], object]) -> Bell:
        """`when` is on the loop's clock. To cancel, pass the same callback to the bell."""
        tick = int(when / GRAIN) + 1
        if (bell := self._bells.get(tick)) is None:
            bell = self._bells[tick] = Bell(self._loop, self._bells, tick)
        bell._callbacks[callback] = None
        return bell
