"""One flight: getting a value for the callers in this loop that missed the same entry.

The flight has a task of its own, which no caller can cancel half way. It claims the lease, or
waits for whoever has it; has the loader run; stores the result; and answers the callers.

Who may have the result is the subtle part:

    caller A:  miss, the loader reads the old row ............. the loader returns
    writer:                        commit, invalidate
    caller B:                                          miss, joins A's flight

B began after the invalidation, so it must not get A's result. Hence the joiner rule. A caller that
began before the load gets its result. A later one gets it only if the store, asked after the flight
closed to newcomers, confirms that nothing was invalidated. Otherwise it goes round again.
"""

import asyncio
import math
from collections.abc import Callable, Hashable, Iterable
from enum import Enum
from typing import NamedTuple, TypeAlias

from asynccache._core.attempt import Failed, Limit, Loaded, Private, Result, attempt, is_shared
from asynccache._core.lease import Lease
from asynccache._core.local import Mark
from asynccache._core.lookup import Lookup, unreadable
from asynccache._core.policy import Policy, Request
from asynccache._core.process import Process
from asynccache._core.shield import Slot
from asynccache._keys.names import EVERYTHING, is_entry
from asynccache._store.protocols import Busy, Granted, Message, Store, Ticket, Want
from asynccache._support.errors import (
    CacheError,
    CacheUnavailable,
    Unserializable,
    describe,
)
from asynccache._support.events import log
from asynccache._support.singleflight import Flight
from asynccache._support.tasks import Tasks, resolve
from asynccache._support.tokens import Tokens
from asynccache._support.wakeups import Wakeups

_FRUITLESS_ROUNDS = 2
"""After this many of others' loads bring nothing, a flight loads by itself and stores nothing.
Otherwise, with a loader that keeps failing, every process would queue behind all the others."""
_MOST_CHANGES = 5
"""Likewise after this many entries have appeared that it cannot use."""
_REFRESH_PAUSE = 0.1
"""How long stale hits refrain from claiming again, after hearing that a refresh is in hand."""


class Signal(Enum):
    AGAIN = "read again: this flight has nothing that you may use"
    ALONE = "load for yourself: this loader's results are private"
    TIMED_OUT = "your deadline has passed"


class Turn(NamedTuple):
    """Asks a caller to run the loader in its own task."""

    report: asyncio.Future[Result | None]
    """For the caller's result, or None if it was cancelled."""
    settled: asyncio.Future[None]
    """Done when the flight has dealt with the report."""


Answer: TypeAlias = Result | Turn | Signal


def kind_of(request: Request, want: Want | None) -> Hashable:
    """Callers share a flight only if they would accept each other's entries."""
    policy = request.policy
    return want, policy.serializer.fingerprint, request.tags.label, policy.detach


class Loads:
    """The flights of one loop, and the news that they wait for."""

    def __init__(self, process: Process, store: Store, tasks: Tasks, tokens: Tokens) -> None:
        self.process = process
        self.store = store
        self.tasks = tasks
        self.tokens = tokens
        self.lookup = Lookup(process, store.entries)
        self.wakeups = Wakeups(tasks.loop)
        self.open: dict[bytes, dict[Hashable, Load]] = {}
        """The flights that may be joined, by entry and then by kind."""
        self.clock = 0
        """Counts the loads and reads that flights begin. A caller notes it when it begins."""
        store.listeners.append(self)

    def tick(self) -> int:
        self.clock += 1
        return self.clock

    def timeout_of(self, policy: Policy) -> float:
        return policy.load_timeout or self.process.settings.load_timeout

    def limit(self, policy: Policy, deadline: float | None = None) -> Limit:
        """On one run of the loader. By default its time starts now."""
        timeout = self.timeout_of(policy)
        return Limit(self.tasks.alarms, timeout, deadline or self.tasks.loop.time() + timeout)

    def revoke(self, names: Iterable[bytes]) -> None:
        """Spare new callers the wait for loads that this process is about to invalidate."""
        tags = {name for name in names if not is_entry(name)}
        groups = self.open.values() if tags else ()
        doomed = [load for group in groups for load in group.values() if load.has_any(tags)]
        doomed += [load for name in names for load in self.open.get(name, {}).values()]
        for load in doomed:
            load.revoke()

    def on_message(self, news: bytes, name: bytes) -> None:
        if news == Message.DROPPED:
            self.process.drop_copies([name])
        else:
            self.wakeups.announce(name, news)

    def on_subscription(self, up: bool) -> None:
        if up:  # Not when it is lost: in an outage, the copies are what shields the origin.
            self.process.drop_copies([EVERYTHING])
        self.wakeups.wake_all()


class Load:
    def __init__(
        self, loads: Loads, request: Request, want: Want | None, rejected: bytes, kind: Hashable
    ) -> None:
        """`want` is None for a flight that must not touch the store; `kind`, for a private one."""
        policy = request.policy
        self._detach = policy.detach and want is not Want.FORCE
        if self._detach and policy.snapshot:
            args, kwargs = policy.snapshot(request.args, request.kwargs)
            request = Request(policy, request.name, request.tags, args, kwargs)
        self._loads = loads
        self._process = loads.process
        self._request = request
        self._want = want
        self._rejected = rejected
        self._kind = kind
        ticket = Ticket(request.name, loads.tokens.new(), None, b"")
        self._lease = Lease(loads.store, loads.tasks, ticket, loads.process.settings.load_lease)
        self._offline = want is None
        self._admitted_in_outage = False
        self._began: int | None = None
        self._mark: Mark | None = None
        self._turn: Turn | None = None
        self._first_seat: asyncio.Future[Answer] | None = None
        self._on_wait: Callable[[], None] | None = None
        self.slot = Slot()
        self.flight: Flight[Answer] = Flight(loads.tasks, Signal.TIMED_OUT)
        if kind:
            loads.open.setdefault(request.name, {})[kind] = self

    def start(
        self, seat: asyncio.Future[Answer] | None = None, on_wait: Callable[[], None] | None = None
    ) -> None:
        """`seat` is that of the caller whose request this is, if it waits.

        A batch passes `on_wait`, to hear that another has the lease. It brings its own slot.
        """
        self._first_seat = seat
        self._on_wait = on_wait
        self.flight.on_deserted = self._give_up
        self._task = self._loads.tasks.spawn(self._fly(), inherit=True, on_cancelled=self._abort)

    @property
    def has_begun(self) -> bool:
        return self._began is not None

    def has_any(self, tags: set[bytes]) -> bool:
        return not tags.isdisjoint(self._request.tags.names)

    def revoke(self) -> None:
        """The result cannot be stored any more, so it is only for those who were here first."""
        if self._began is not None:
            self._close()
            self.flight.answer(Signal.AGAIN, began_from=self._began)
            self._lease.stop_renewing()
            self._loads.tasks.spawn(self._lease.abandon(self._process.courier))

    async def _fly(self) -> None:
        try:
            if await self._claim_or_wait() and (result := await self._load()):
                await self._publish(result)
        except asyncio.CancelledError:
            self._end(_CLOSED)
        except GeneratorExit:
            raise
        except BaseException as error:  # The callers raise it, as they would without a cache.
            self._end(Failed(error, error.__traceback__))
        self._end(Signal.AGAIN)
        if self._lease.maybe_held:
            await self._lease.abandon(self._process.courier)

    # Before the load

    async def _claim_or_wait(self) -> bool:
        """True if this flight is to load, with or without the lease. It then has a slot."""
        shield = self._process.shield
        if self._want:
            try:
                if not await self._contend(self._want):
                    return False
            except CacheUnavailable:
                self._offline = True
                if self._want is Want.REFRESH:
                    return False
                shield.permit_unaided()
        if not self._lease.held:
            if self._offline and not self._admitted_in_outage:
                shield.release(self.slot)
            if not (self.slot.granted or self._on_wait):
                await shield.acquire(self.slot, wait=True)
            await asyncio.sleep(0)  # Callers that begin in this turn are still in time.
        return True

    async def _contend(self, want: Want) -> bool:
        loads, shield, request = self._loads, self._process.shield, self._request
        holders, changes = set(), 0
        while changes < _MOST_CHANGES:
            # The slot comes first, so that no lease is held, and waited for, by a queued load.
            if not self._on_wait:
                await shield.acquire(self.slot, wait=want is not Want.REFRESH)
            self._admitted_in_outage = shield.strained
            if self._process.breakers.down:  # A claim that is never sent needs no clean-up.
                raise unreadable()
            news = loads.wakeups.watch(request.name)
            try:
                claim = await self._lease.claim(want, self._rejected, request.tags, self.revoke)
                if isinstance(claim, Granted):
                    return True
                shield.release(self.slot)
                if want is Want.REFRESH:
                    self.flight.end(Signal.AGAIN)
                    if isinstance(claim, Busy):
                        await asyncio.sleep(min(claim.remaining, _REFRESH_PAUSE))
                    return False
                if isinstance(claim, Busy):
                    holders.add(claim.holder)
                    if len(holders) > _FRUITLESS_ROUNDS:
                        break
                    loads.store.listen()
                    if self._on_wait:
                        self._on_wait()
                    word = await loads.wakeups.sleep(news, claim.remaining)
                    if word == Message.UNSTORABLE:
                        break
                    if word != Message.STORED:
                        continue
                else:
                    changes += 1
            finally:
                loads.wakeups.unwatch(request.name, news)
            if await self._answer_from_store():
                return False
        return True

    async def _answer_from_store(self) -> bool:
        policy, name, tags, *_ = self._request
        began = self._loads.tick()
        found = await self._loads.lookup.find(name, tags, policy.serializer)
        if entry := found.fresh_entry:
            self.flight.answer(Loaded(entry.value), began_before=began)
            return True
        self._rejected = found.head
        return False

    def _give_up(self) -> None:
        """Every caller has left, and no load has begun."""
        self._close()
        self._task.cancel()

    # The load

    async def _load(self) -> Result | None:
        """None if every caller that could have run the loader has left."""
        self.flight.on_deserted = None
        if self._detach:
            self._begin()
            return await self._load_here()
        loop = self._loads.tasks.loop
        private = 0
        while seat := next(self.flight.waiting(), None):
            self._begin()
            turn = self._turn = Turn(loop.create_future(), loop.create_future())
            seat.set_result(turn)
            result = await turn.report
            private += isinstance(result, Private)
            if result and (is_shared(result) or self._want is Want.REFRESH or private > 1):
                return result
            resolve(turn.settled, None)
        return None

    async def _load_here(self) -> Result:
        limit = self._loads.limit(self._request.policy)
        try:
            return await attempt(self._process, self._request, self.slot, limit)
        except asyncio.CancelledError as cancelled:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            error = CacheError("The loader awaited something that was cancelled")
            error.__cause__ = cancelled  # Raising it as it is would cancel every caller.
            return Failed(error)

    def _begin(self) -> None:
        self._began = self._loads.tick()
        self._mark = self._process.copies.mark() if self._process.copies else None

    # After the load

    async def _publish(self, result: Result) -> None:
        self._process.shield.release(self.slot)
        self._close()
        try:
            confirmed = self._lease.held and await self._settle(result)
        except CacheUnavailable:
            confirmed, self._offline = False, True

        policy = self._request.policy
        if isinstance(result, Failed) and self._want is Want.REFRESH and not self._on_wait:
            log.warning("Refreshing %s failed: %s", policy.meter.name, describe(result.error))
        if not is_shared(result):
            if self._first_seat:
                resolve(self._first_seat, result)
            self.flight.end(Signal.ALONE if isinstance(result, Private) else Signal.AGAIN)
            return
        if isinstance(result, Loaded):
            self._update_copies(result, confirmed)
        self.flight.answer(result, began_before=math.inf if confirmed else self._began or 0)

    def _update_copies(self, result: Loaded, confirmed: bool) -> None:
        process, (_, name, tags, *_) = self._process, self._request
        if self._want is Want.FORCE:
            process.drop_copies([name])
            if self._offline:
                process.courier.send([name])  # The old value must not outlive the outage.
        elif process.copies and self._mark and result.life and (confirmed or self._offline):
            process.copies.put(name, result.value, tags, self._mark, result.life.fresh)

    async def _settle(self, result: Result) -> bool:
        """Store or release. True if nothing has invalidated the entry since the claim."""
        lease, refresh = self._lease, self._want is Want.REFRESH
        if isinstance(result, Failed):
            hopeless = isinstance(result.error, Unserializable)
            news = Message.UNSTORABLE if hopeless else Message.RELEASED
            return await lease.release(news, back_off=refresh)
        if isinstance(result, Private):
            return await lease.release(Message.UNSTORABLE)
        if result.life:
            return await lease.fill(result.value, result.life, drop_copies=self._want is Want.FORCE)
        return await lease.release(
            Message.UNSTORABLE, forget=not result.degraded, back_off=refresh and result.degraded
        )

    def _close(self) -> None:
        """Admit no more callers. A successor under the same name is left alone."""
        name = self._request.name
        group = self._loads.open.get(name)
        if group and group.get(self._kind) is self:
            del group[self._kind]
            if not group:
                del self._loads.open[name]

    def _end(self, answer: Answer) -> None:
        self._close()
        self._process.shield.release(self.slot)
        self.flight.end(answer)
        if self._turn:
            resolve(self._turn.settled, None)

    def _abort(self) -> None:
        self._end(_CLOSED)


_CLOSED = Failed(CacheUnavailable("The cache was closed while this call was waiting for a load"))
