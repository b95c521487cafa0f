"""Deadlines that a busy event loop does not use up."""

import asyncio
from collections.abc import Callable
from contextvars import Context

TICKS = 20
"""A timeout is this many ticks."""


class IoTimeout:
    """Counts time in ticks of a timer.

    A loop that is blocked or swamped for ten seconds runs the timer once, late, and reads its
    sockets between any two ticks. So a deadline in ticks passes only if Redis really stayed
    silent while we listened.
    """

    def __init__(
        self, loop: asyncio.AbstractEventLoop, timeout: float, on_tick: Callable[[], bool]
    ) -> None:
        """`on_tick` returns whether to go on ticking."""
        self._loop = loop
        self._interval = timeout / TICKS
        self._on_tick = on_tick
        self._timer: asyncio.TimerHandle | None = None
        self._context = Context()
        self.now = 0

    def deadline(self) -> int:
        """The tick at which a timeout that starts now is over. Starts the ticking."""
        if self._timer is None:
            self._arm()
        return self.now + TICKS - 1  # Timers run late, and a timeout is an upper bound.

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _arm(self) -> None:
        self._timer = self._loop.call_later(self._interval, self._tick, context=self._context)

    def _tick(self) -> None:
        self.now += 1
        self._timer = None
        if self._on_tick() and self._timer is None:
            self._arm()
