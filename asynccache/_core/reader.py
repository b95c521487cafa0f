"""The read path, as one caller goes through it."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from asynccache._core import scope
from asynccache._core.attempt import Failed, Loaded, Private, Result, attempt, timed_out
from asynccache._core.load import Answer, Load, Loads, Signal, Turn, kind_of
from asynccache._core.lookup import UNREADABLE, Found
from asynccache._core.policy import Policy, Request
from asynccache._keys.binding import Arguments, Keywords
from asynccache._keys.names import UNTAGGED, Tags
from asynccache._store.protocols import Want
from asynccache._support.errors import CacheUnavailable, LoadTimeout, Overloaded
from asynccache._support.events import Meter
from asynccache._support.tasks import resolve
from asynccache._values.codec import ABSENT, Serializer

_current_scope = scope.current.get


class Reader:
    def __init__(self, loads: Loads) -> None:
        self._loads = loads
        self._process = loads.process
        self._lookup = loads.lookup
        self._loop = loads.tasks.loop
        self._cache = loads.process.observers
        self._pending = loads.process.pending
        self._read = loads.store.entries.read
        self._copies = loads.process.copies

    async def get(
        self, policy: Policy, name: bytes, tags: Tags, args: Arguments, kwargs: Keywords
    ) -> Any:
        """The value of a cached call that the local tier does not have."""
        if (within := _current_scope()) and within.bypasses(self._cache, name):
            return await policy.loader(*args, **kwargs)

        # This is `Lookup.find`, spread out to spare every hit a coroutine.
        began, meter = self._loads.clock, policy.meter
        mark = self._copies.mark() if self._copies else None
        found: Found | Tags = UNREADABLE
        if not (self._pending.debts and self._pending.blocks(name, tags)):
            try:
                values = await self._read(name, tags.wanted)
            except CacheUnavailable:
                pass
            else:
                found = self._lookup.judge(values, name, tags, policy.serializer, mark)
                del values  # Those of a whole batch, which a miss would hold while it waits.
        if isinstance(found, Tags):
            found = await self._lookup.find(name, found, policy.serializer)
        if found.expired_for < 0:
            if meter.callbacks:
                meter.record("hit")
            else:
                meter.stats.hits += 1
            return found.value

        request = Request(policy, name, tags, args, kwargs)
        if found.expired_for < policy.expiry.stale_for:
            return await self._serve_stale(request, found, began)

        meter.record("miss")
        if policy.exists and not await _ask(policy.exists, request):
            meter.record("refused")
            return None
        deadline = self._loop.time() + self._loads.timeout_of(policy)
        while (answer := await self._fly(request, found, began, deadline)) is None:
            found = await self._lookup.find(name, tags, policy.serializer)
            if found.expired_for < policy.expiry.stale_for:
                return found.value
        if isinstance(answer, Failed):
            return await self._recover(request, found, answer)
        return value_of(policy, answer)

    async def peek(self, name: bytes, serializer: Serializer, meter: Meter) -> Any:
        """A fresh value, or `ABSENT`. It loads nothing."""
        within = _current_scope()
        if within and within.bypasses(self._cache):
            return ABSENT
        if (
            self._copies
            and (value := self._copies.serve(name, UNTAGGED, serializer, True)) is not ABSENT
        ):
            meter.record("local_hit")
            return value
        found = await self._lookup.find(name, UNTAGGED, serializer, adopt=True)
        meter.record("hit" if found.expired_for < 0 else "miss")
        return found.value if found.expired_for < 0 else ABSENT

    async def refresh(self, request: Request) -> Any:
        """Load and store now, whatever is stored or being loaded."""
        policy, name, _, args, kwargs = request
        within = _current_scope()
        if within and within.bypasses(self._cache, name):
            return await policy.loader(*args, **kwargs)
        self._loads.revoke([name])
        load = Load(self._loads, request, Want.FORCE, b"", kind=None)
        deadline = self._loop.time() + self._loads.timeout_of(policy)
        answer = await self._wait(load, request, self._loads.clock, deadline, first=True)
        if isinstance(answer, Failed):
            raise answer.error.with_traceback(answer.traceback)
        assert answer, "the only caller of a flight gets its turn"
        return value_of(request.policy, answer)

    async def _serve_stale(self, request: Request, found: Found, began: int) -> Any:
        """Return the old value, and see to it that one refresh runs."""
        policy = request.policy
        kind = kind_of(request, Want.REFRESH)
        if kind not in self._loads.open.get(request.name, ()):
            load = Load(self._loads, request, Want.REFRESH, found.head, kind)
            if policy.detach:
                load.start()
            else:  # The loader borrows from its caller, so it cannot run after the call.
                deadline = self._loop.time() + self._loads.timeout_of(policy)
                answer = await self._wait(load, request, began, deadline, first=True)
                if isinstance(answer, Private) or (
                    isinstance(answer, Loaded) and not answer.degraded
                ):
                    return value_of(request.policy, answer)
        policy.meter.record("stale_hit")
        return found.value

    def _fly(
        self, request: Request, found: Found, began: int, deadline: float
    ) -> Awaitable[Result | None]:
        """Join the entry's flight, or start it."""
        pending = self._process.pending
        blocked = pending.debts and pending.blocks(request.name, request.tags)
        want = None if blocked else Want.MISS
        kind = kind_of(request, want)
        group = self._loads.open.get(request.name)
        if group and (load := group.get(kind)):
            request.policy.meter.record("coalesced")
            return self._wait(load, request, began, deadline, first=False)
        load = Load(self._loads, request, want, found.head, kind)
        return self._wait(load, request, began, deadline, first=True)

    async def _wait(
        self, load: Load, request: Request, began: int, deadline: float, *, first: bool
    ) -> Result | None:
        """The flight's result, or None if this caller has to read again."""
        seat = load.flight.join(began, deadline)
        if (within := _current_scope()) and (slot := within.slot_of(self._cache)):
            self._process.shield.offer(slot, load.slot)
            if within.in_batch():
                self._limit_patience(load, seat, first)
        if first:
            load.start(seat)
        try:
            answer = await seat
        except asyncio.CancelledError:
            # The turn may have come in the same instant as the cancellation.
            if seat.done() and not seat.cancelled() and isinstance(turn := seat.result(), Turn):
                resolve(turn.report, None)
            load.flight.leave()
            raise
        if type(answer) is Loaded:
            return answer
        if isinstance(answer, Turn):
            if self._loop.time() < deadline:
                return await self._take_turn(answer, load, request, deadline)
            resolve(answer.report, None)  # Alarms ring late, and the origin is slow enough.
            answer = Signal.TIMED_OUT
        if not isinstance(answer, Signal):
            return answer
        if answer is Signal.ALONE:
            load.flight.leave()
            alone = Load(self._loads, request, None, b"", kind=None)
            return await self._wait(alone, request, began, deadline, first=True)
        if answer is Signal.AGAIN and self._loop.time() < deadline:
            return None
        load.flight.leave()
        return Failed(timed_out(request.policy, self._loads.timeout_of(request.policy)))

    def _limit_patience(self, load: Load, seat: asyncio.Future[Answer], first: bool) -> None:
        """The other loader may be waiting for our batch in turn; see `squadron.py`."""

        def give_up() -> None:
            if not (first and load.has_begun):
                resolve(seat, Signal.ALONE)

        timer = self._loop.call_later(self._process.settings.load_lease, give_up)
        seat.add_done_callback(lambda _: timer.cancel())

    async def _take_turn(self, turn: Turn, load: Load, request: Request, deadline: float) -> Result:
        result = None
        try:
            limit = self._loads.limit(request.policy, deadline)
            result = await attempt(self._process, request, load.slot, limit)
        finally:
            resolve(turn.report, result)
        await turn.settled
        return result

    async def _recover(self, request: Request, found: Found, failure: Failed) -> Any:
        """The expired value or the fallback, where the options allow one; else the error."""
        policy, error = request.policy, failure.error
        if isinstance(error, Overloaded):
            policy.meter.record("shed")
        if policy.serves_stale_on(error, found.expired_for):
            policy.meter.record("stale_hit")
            return found.value
        if policy.fallback and isinstance(error, Overloaded | LoadTimeout):
            if within := _current_scope():
                within.degrade()
            return await _ask(policy.fallback, request)
        raise error.with_traceback(failure.traceback)


def value_of(policy: Policy, result: Loaded | Private) -> Any:
    if isinstance(result, Private):
        scope.keep_private()
        return result.value
    if result.degraded and (within := _current_scope()):
        within.degrade()
    return policy.serializer.unpack(result.value)


async def _ask(function: Callable[..., Any], request: Request) -> Any:
    result = function(*request.args, **request.kwargs)
    return await result if inspect.isawaitable(result) else result
