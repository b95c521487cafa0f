"""I/O timeouts that a busy event loop does not use up."""

import asyncio
from collections.abc import Callable

from asynccache._support.timers import Ticker

TICKS = 20
"""A timeout is this many ticks."""

SLOWEST_UPLOAD = 512 * 1024
"""Bytes a second. Leases and deadlines allow a large value this much time to reach Redis."""


class IoTimeout(Ticker):
    """Counts time in ticks of a timer.

    A loop that is blocked or swamped for ten seconds runs the timer once, late, and reads its
    sockets between any two ticks. So a deadline in ticks passes only if Redis really stayed
    silent while the loop listened.
    """

    def __init__(
        self, loop: asyncio.AbstractEventLoop, timeout: float, on_tick: Callable[[], bool]
    ) -> None:
        super().__init__(loop, timeout / TICKS, on_tick)

    def deadline(self) -> int:
        """The tick at which a timeout that starts now is over. Starts the ticking."""
        self.start()
        return self.ticks + TICKS - 1  # Timers run late, and a timeout is an upper bound.
