"""One task's hold of a lock, from its grant until it is released or lost."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from asynccache._locks.watchdog import Watchdog
from asynccache._support.errors import LockLost
from asynccache._support.events import Meter
from asynccache._support.tasks import Tasks


class Terms(NamedTuple):
    lease: float
    renew: bool
    wait: float
    max_hold: float | None


class Grant(NamedTuple):
    name: bytes
    token: bytes
    fence: int | None
    since: float
    """The loop's time before it was asked for."""
    valid_for: float


class Granter(Protocol):
    """One event loop's source of locks."""

    tasks: Tasks
    holds: set["Hold"]

    async def acquire(self, name: bytes, lease: float, wait: float) -> Grant | None:
        """None after `wait`. If it raises or is cancelled, it leaves nothing held."""

    async def renew(self, name: bytes, token: bytes, lease: float) -> bool: ...

    async def release(self, name: bytes, token: bytes, lease: float) -> bool | None:
        """Whether the token held the lock, or None if that could not be learned."""

    def abandon(self, name: bytes, token: bytes, lease: float) -> None:
        """Release in the background."""

    async def holder(self, name: bytes) -> bytes | None: ...


class Hold:
    def __init__(
        self,
        granter: Granter,
        grant: Grant,
        terms: Terms,
        owner: asyncio.Task[Any],
        meter: Meter,
        forget: Callable[["Hold"], None],
    ) -> None:
        self.granter = granter
        self.grant = grant
        self.owner = owner
        self.depth = 1
        self.guards: list[asyncio.Timeout] = []
        """One for each `async with` that the owner is in. The first cancels its body on a loss."""
        self._lease = terms.lease
        self._meter = meter
        self._forget = forget
        self._loop = loop = granter.tasks.loop
        self._loss = ""
        self._watchdog: Watchdog | None = None
        self._timers: list[asyncio.TimerHandle] = []
        if terms.renew:
            self._watchdog = Watchdog(
                granter.tasks, grant.valid_for, grant.since, self._renew, self._unrenewed
            )
        else:
            ran_out = "its lease ran out. Lengthen the lease, or leave renew=True"
            self._timers.append(loop.call_at(self._deadline, self.lose, ran_out))
        if terms.max_hold is not None:
            too_long = f"it was held for max_hold ({terms.max_hold:g} s)"
            self._timers.append(loop.call_later(terms.max_hold, self.lose, too_long))
        granter.holds.add(self)
        owner.add_done_callback(self._orphaned)

    @property
    def _deadline(self) -> float:
        if self._watchdog:
            return self._watchdog.deadline
        return self.grant.since + self.grant.valid_for

    def loss(self) -> LockLost | None:
        """Why it is known to be lost. A blocked loop's timers are late, so it reads the clock."""
        if not self._loss and self._loop.time() >= self._deadline:
            self.lose("its lease ran out before a renewal was confirmed")
        return LockLost(f"The lock was lost: {self._loss}.") if self._loss else None

    def lose(self, why: str) -> None:
        if self in self.granter.holds:
            self._abandon()
            self._note_loss(why)
            if self.guards:
                self.guards[0].reschedule(0)

    async def release(self) -> LockLost | None:
        """Returns the loss, if it was lost. Cancelling the caller does not stop the release."""
        self.owner.remove_done_callback(self._orphaned)
        self._forget(self)
        if loss := self.loss():
            return loss
        self._stop()
        try:
            held = await self.granter.release(self.grant.name, self.grant.token, self._lease)
        except asyncio.CancelledError:
            self._abandon()  # Releasing twice is harmless, and saves a task in every other case.
            raise
        if held is not False:
            return None
        self._note_loss("it was no longer this holder's when it was released")
        return self.loss()

    def _abandon(self) -> None:
        self._stop()
        self.granter.abandon(self.grant.name, self.grant.token, self._lease)

    def _stop(self) -> None:
        self.granter.holds.discard(self)
        if self._watchdog:
            self._watchdog.stop()
            self._watchdog = None  # It refers back to this, and a cycle would await the collector.
        for timer in self._timers:
            timer.cancel()

    def _note_loss(self, why: str) -> None:
        self._loss = why
        self._meter.record("lock_lost")

    async def _renew(self) -> bool:
        return await self.granter.renew(self.grant.name, self.grant.token, self._lease)

    def _unrenewed(self) -> None:
        if not self.loss():
            self.lose("it expired, or was deleted or taken over")

    def _orphaned(self, owner: asyncio.Task[Any]) -> None:
        self._forget(self)
        if self in self.granter.holds:
            self._abandon()
            self._loss = "the task that acquired it has ended. Use it within one task"
