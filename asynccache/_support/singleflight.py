"""Callers that wait together for one piece of work."""

import asyncio
import math
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from asynccache._support.tasks import Tasks, resolve
from asynccache._support.timers import GRAIN, Bell

T = TypeVar("T")


class _Cohort(Generic[T]):
    """The seats of callers that began together, and whose deadlines share an alarm."""

    __slots__ = ("began", "bell", "on_deadline", "seats", "until")

    def __init__(self, began: int, until: float, on_deadline: T) -> None:
        self.began = began
        self.until = until
        self.on_deadline = on_deadline
        self.seats: list[asyncio.Future[T]] = []
        self.bell: Bell | None = None

    def expire(self) -> None:
        seats, self.seats, self.began = self.seats, [], -1
        for seat in seats:
            resolve(seat, self.on_deadline)


class Flight(Generic[T]):
    """Each caller has a seat: a future of its own, so that cancelling it disturbs no other.

    A caller states when it `began`, on a counter of the owner's choice, so that the owner can
    answer those who came before some moment differently from those who came after.
    """

    __slots__ = ("_cohorts", "_on_deadline", "_present", "_tasks", "on_deserted")

    def __init__(self, tasks: Tasks, on_deadline: T) -> None:
        self._tasks = tasks
        self._on_deadline = on_deadline
        self._cohorts: list[_Cohort[T]] = []
        self._present = 0
        self.on_deserted: Callable[[], None] | None = None
        """Called when the last caller leaves without an answer."""

    def join(self, began: int, deadline: float) -> asyncio.Future[T]:
        """Take a seat. Call `leave` if the wait for it is cancelled or meets the deadline."""
        last = self._cohorts[-1] if self._cohorts else None
        if not (last and last.began == began and last.until - GRAIN <= deadline <= last.until):
            self._cohorts.append(last := _Cohort(began, deadline + GRAIN, self._on_deadline))
            if deadline != math.inf:
                last.bell = self._tasks.alarms.set(last.until, last.expire)
        seat: asyncio.Future[T] = asyncio.Future(loop=self._tasks.loop)
        last.seats.append(seat)
        self._present += 1
        return seat

    def leave(self) -> None:
        self._present -= 1
        if not self._present and self.on_deserted:
            self.on_deserted()

    def waiting(self) -> Iterator[asyncio.Future[T]]:
        """The seats that still want an answer."""
        return (seat for cohort in self._cohorts for seat in cohort.seats if not seat.done())

    def answer(self, answer: T, *, began_from: int = 0, began_before: float = math.inf) -> None:
        for cohort in self._cohorts:
            if began_from <= cohort.began < began_before:
                for seat in cohort.seats:
                    if not seat.done():
                        seat.set_result(answer)
                cohort.seats.clear()

    def end(self, answer: T) -> None:
        """Give everyone who is left this answer."""
        self.on_deserted = None
        self.answer(answer)
        while self._cohorts:
            if (cohort := self._cohorts.pop()).bell:
                cohort.bell.cancel(cohort.expire)
