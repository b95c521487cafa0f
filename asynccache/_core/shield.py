"""The cap on loads that run at once in a process, which shields the origin."""

import asyncio
import math
import threading
from collections import OrderedDict, deque
from time import monotonic

from asynccache._redis.breaker import Breakers, Health
from asynccache._support.errors import Overloaded
from asynccache._support.tasks import resolve_from_any_thread

_WARM_UP_LOADS = 32
"""The cap where Redis stores again if `outage_loads` is 0, at which it would never warm up."""
_WARM_UP_QUIET = 5.0
_WARM_UP_LONGEST = 60.0


class Slot:
    """One load's place under the cap, or its wait for one.

    A loader that awaits a nested cached call asks nothing of the origin meanwhile, so it lends its
    slot to the nested load. Nested calls therefore always make progress, at any cap.
    """

    __slots__ = ("borrower", "granted", "lender", "offers", "takers", "waiter")

    def __init__(self) -> None:
        self.granted = False
        self.waiter: asyncio.Future[bool] | None = None
        self.offers: list[Slot] = []
        self.takers: deque[Slot] | None = None
        self.lender: Slot | None = None
        self.borrower: Slot | None = None


class Shield:
    """Shared by all loops and threads."""

    def __init__(
        self, breakers: Breakers, max_loads: int | None, outage_loads: int, max_queued: int
    ) -> None:
        self._breakers = breakers
        self._normal = math.inf if max_loads is None else max_loads
        self._outage_loads = outage_loads
        self._max_queued = max_queued
        self._lock = threading.Lock()
        self._running = 0
        self._queue: OrderedDict[Slot, None] = OrderedDict()
        self._warm_at = self._warm_by = 0.0

    def counts(self) -> tuple[int, int]:
        """The loads that run, and that are queued."""
        return self._running, len(self._queue)

    @property
    def strained(self) -> bool:
        """Some shard has failed, so the cap of an outage is on."""
        return self._breakers.health is not Health.UP

    def permit_unaided(self) -> None:
        """Raise if a load that Redis failed to serve is to be shed, whatever other shards do."""
        if not self._outage_loads:
            raise self._overloaded()

    def warm_up(self) -> None:
        """The cache may have gone cold. Keep the cap on until no load has queued for a while."""
        with self._lock:
            self._warm_at = monotonic() + _WARM_UP_QUIET
            self._warm_by = monotonic() + _WARM_UP_LONGEST
            self._admit()

    async def acquire(self, slot: Slot, *, wait: bool) -> None:
        """Raises `Overloaded` if there is no room, even to wait. Always `release` afterwards."""
        with self._lock:
            limit = self._limit()
            if self._running < limit and not self._queue:
                self._running += 1
                slot.granted = True
                return
            if limit and any(self._lend(lender, slot) for lender in slot.offers):
                return
            if not (wait and limit and (slot.offers or len(self._queue) < self._max_queued)):
                raise self._overloaded()
            waiter = slot.waiter = asyncio.get_running_loop().create_future()
            self._queue[slot] = None
            for lender in slot.offers:
                _line_up(lender, slot)
            self._admit()
        if not await waiter:
            raise self._overloaded()

    def offer(self, lender: Slot, slot: Slot) -> None:
        """Let `slot` borrow from a loader that waits for it."""
        with self._lock:
            slot.offers.append(lender)
            if slot not in self._queue:
                return
            if self._lend(lender, slot):
                self._wake(slot, True)
            else:
                _line_up(lender, slot)

    def release(self, slot: Slot) -> None:
        with self._lock:
            self._queue.pop(slot, None)
            if not slot.granted:
                return
            slot.granted = False
            lender, heir = slot.lender, slot.borrower
            slot.lender = slot.borrower = None
            if heir:  # A nested load outlives its caller, and takes over its place.
                heir.lender = lender
                if lender:
                    lender.borrower = heir
            elif lender:
                lender.borrower = None
                while lender.takers and not lender.borrower:
                    if (taker := lender.takers.popleft()) in self._queue:
                        self._lend(lender, taker)
                        self._wake(taker, True)
            else:
                self._running -= 1
                self._admit()

    def _limit(self) -> float:
        if self.strained:
            least = _WARM_UP_LOADS if self._breakers.storing else 0
            return min(self._normal, self._outage_loads or least)
        if self._warm_by:
            now = monotonic()
            if self._queue:
                self._warm_at = now + _WARM_UP_QUIET
            if now < min(self._warm_at, self._warm_by):
                return min(self._normal, self._outage_loads or _WARM_UP_LOADS)
            self._warm_by = 0.0
        return self._normal

    def _admit(self) -> None:
        while self._queue and (self._running < (limit := self._limit()) or not limit):
            slot = next(iter(self._queue))
            slot.granted = self._wake(slot, bool(limit)) and bool(limit)
            self._running += slot.granted

    def _lend(self, lender: Slot, slot: Slot) -> bool:
        if lender.granted and not lender.borrower:
            lender.borrower, slot.lender, slot.granted = slot, lender, True
        return slot.granted

    def _wake(self, slot: Slot, admitted: bool) -> bool:
        del self._queue[slot]
        return slot.waiter is not None and resolve_from_any_thread(slot.waiter, admitted)

    def _overloaded(self) -> Overloaded:
        cause = "Redis is unavailable, and outage_loads" if self.strained else "the cap on loads"
        return Overloaded(
            f"The load was shed: {cause} leaves no room for it. Give the function a fallback, "
            "or raise max_loads, outage_loads or max_queued_loads."
        )


def _line_up(lender: Slot, slot: Slot) -> None:
    if lender.takers is None:
        lender.takers = deque()
    lender.takers.append(slot)
