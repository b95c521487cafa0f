"""Timers that cost less than one timer of the loop for each deadline."""

import asyncio
from collections.abc import Callable
from contextvars import Context
from typing import TypeAlias

GRAIN = 0.01
"""A timer fires up to this many seconds late, together with others."""

Callback: TypeAlias = Callable[[], object]


class Timers:
    """For deadlines that are nearly always cancelled. Those within `GRAIN` share a loop timer."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self.slots: dict[float, tuple[dict[Callback, None], asyncio.TimerHandle]] = {}

    def set(self, when: float, callback: Callback) -> float:
        """Call back after `when`, on the loop's clock. Returns the slot to pass to `cancel`."""
        slot = min(when, 1e12) // GRAIN + 1
        if slot not in self.slots:
            timer = self._loop.call_at(slot * GRAIN, self._fire, slot, context=Context())
            self.slots[slot] = {}, timer
        self.slots[slot][0][callback] = None
        return slot

    def cancel(self, slot: float, callback: Callback) -> None:
        if slot in self.slots:
            callbacks, timer = self.slots[slot]
            callbacks.pop(callback, None)
            if not callbacks:
                del self.slots[slot]
                timer.cancel()

    def _fire(self, slot: float) -> None:
        callbacks = self.slots[slot][0]
        while callbacks:  # A callback may cancel others, or set more.
            for callback in list(callbacks):
                if callback in callbacks:
                    self.cancel(slot, callback)
                    callback()


class Ticker:
    """Calls `on_tick` at an interval, from `start` until it returns False."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, interval: float, on_tick: Callable[[], bool]
    ) -> None:
        self.ticks = 0
        self._loop = loop
        self._interval = interval
        self._on_tick = on_tick
        self._timer: asyncio.TimerHandle | None = None
        self._started = 0.0
        self._context = Context()

    def start(self) -> None:
        now = self._loop.time()
        # If the loop's clock has gone back, a test had frozen it, and the timer will never fire.
        if self._timer is None or now < self._started:
            self.stop()
            self._started = now
            self._timer = self._loop.call_later(self._interval, self._tick, context=self._context)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _tick(self) -> None:
        self.ticks += 1
        self._timer = None
        if self._on_tick():
            self.start()
