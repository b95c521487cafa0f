"""The flights of one batch, which share a load slot and a run of the loader.

Each entry has its own flight and lease. The caller collects the turns that they hand it and takes
them together, before it waits for anyone else. So overlapping batches cannot deadlock.

A loader that makes cached calls does wait while it holds leases, and batching can close a cycle
that the data does not have:

    batch A:  holds 1 and 2; the loader needs 3, the parent of 1
    batch B:  holds 3 and 4; the loader needs 2, the parent of 4

So a batch inside another's loader has limited patience, and then loads the rest for itself.
"""

import asyncio
import functools
import math
from collections.abc import Hashable, Set
from typing import TypeAlias

from asynccache._core import scope
from asynccache._core.attempt import Failed, Result, encode, run_loader, timed_out
from asynccache._core.load import Answer, Load, Loads, Signal, Turn, kind_of
from asynccache._core.policy import Policy, Request
from asynccache._core.shield import Slot
from asynccache._store.protocols import Want
from asynccache._support.errors import Overloaded, describe
from asynccache._support.events import Meter, log
from asynccache._support.tasks import groups_of, paced, resolve

Wants: TypeAlias = dict[bytes, Want | None]
"""None is for an entry that the caller is to load alone."""

_AFTER_THE_LOADER = 0.03
"""Lets a running loader meet its own deadline first, and so count as timed out."""


class _Held(set[bytes]):
    """The entries whose leases a batch has, or may get, while its loader runs."""

    function: Meter


class _BatchFailed(Failed):
    """The error may be about any of the ids that were loaded together."""

    names: Set[bytes]


class Squadron:
    def __init__(
        self, loads: Loads, policy: Policy, requests: dict[bytes, Request], deadline: float
    ) -> None:
        """Each request's one argument is its id."""
        self._loads = loads
        self._shield = loads.process.shield
        self._policy = policy
        self._requests = requests
        self._deadline = deadline
        self._slot = Slot()
        self._capped = False
        self._refreshing = False
        self._seats: dict[bytes, tuple[Load, asyncio.Future[Answer]]] = {}
        self._undecided: set[bytes] = set()
        self._turns: dict[bytes, Turn] = {}
        self._answers: dict[bytes, Result | Signal] = {}
        self._news = asyncio.Event()
        self._shares: dict[int, tuple[Failed, bool]] = {}

    async def fly(
        self, wants: Wants, heads: dict[bytes, bytes], began: int
    ) -> dict[bytes, Result | Signal]:
        """An answer for each entry. `heads` are those of the entries that the caller rejected."""
        limit = None if self._deadline == math.inf else self._deadline + _AFTER_THE_LOADER
        self._refreshing = Want.REFRESH in wants.values()
        if (within := scope.current.get()) and (
            own := within.slot_of(self._loads.process.observers)
        ):
            self._shield.offer(own, self._slot)
        try:
            async with asyncio.timeout_at(limit):
                await self._board(wants, heads, began)
                await self._serve(self._patience(within))
            return dict.fromkeys(self._seats, Signal.ALONE) | self._answers
        except Overloaded as error:
            failure = Failed(error)
        except TimeoutError:
            failure = Failed(timed_out(self._policy, self._loads.timeout_of(self._policy)))
        finally:
            self._leave()
        return dict.fromkeys(wants, failure) | self._answers

    async def _board(self, wants: Wants, heads: dict[bytes, bytes], began: int) -> None:
        """Join or start each flight, and wait until ours have their leases or wait for one."""
        if not all(self._running(name, want) for name, want in wants.items()):
            await self._admit(wait=any(want is not Want.REFRESH for want in wants.values()))
        for group in groups_of(wants):
            for name in group:
                self._join(name, wants[name], heads.get(name, b""), began)
            await asyncio.sleep(0)
            while self._undecided:
                self._news.clear()
                await self._news.wait()

    async def _serve(self, patience: float | None) -> None:
        """Take turns and wait for answers, until all are in or none has come for `patience`."""
        while self._seats or self._turns:
            if self._turns:
                await self._take_turns()
                continue
            self._shield.release(self._slot)
            self._news.clear()
            try:
                async with asyncio.timeout(patience):
                    await self._news.wait()
            except TimeoutError:
                if not self._turns:
                    return

    def _patience(self, within: scope.Scope | None) -> float | None:
        levels = within.levels() if within else ()
        held = [at.loading for at in levels if type(at.loading) is _Held and len(at.loading) > 1]
        if any(outer.function is self._policy.meter for outer in held):
            return 0  # With recursion, a cycle is likely.
        return self._loads.process.settings.load_lease if held else None

    def _join(self, name: bytes, want: Want | None, head: bytes, began: int) -> None:
        running = self._running(name, want)
        if running and want is Want.REFRESH:
            self._answers[name] = Signal.AGAIN
            return
        want, kind = self._kind(name, want)
        load = running or Load(self._loads, self._requests[name], want, head, kind)
        seat = load.flight.join(began, math.inf)
        seat.add_done_callback(functools.partial(self._on_answer, name))
        self._seats[name] = load, seat
        if running:
            self._policy.meter.record("coalesced")
        else:
            self._undecided.add(name)
            load.start(seat, on_wait=functools.partial(self._on_decided, name))

    def _kind(self, name: bytes, want: Want | None) -> tuple[Want | None, Hashable]:
        request = self._requests[name]
        if want in (None, Want.FORCE):
            return want, None
        if self._loads.process.pending.blocks(name, request.tags):
            want = None
        # A single caller must not join: if the turn fell to it, it would load without a slot.
        return want, (Squadron, kind_of(request, want))

    def _running(self, name: bytes, want: Want | None) -> Load | None:
        group = self._loads.open.get(name)
        return group.get(self._kind(name, want)[1]) if group else None

    def _on_decided(self, name: bytes) -> None:
        self._undecided.discard(name)
        self._news.set()

    def _on_answer(self, name: bytes, seat: asyncio.Future[Answer]) -> None:
        if self._seats.pop(name, None):
            if isinstance(answer := seat.result(), Turn):
                self._turns[name] = answer
            elif isinstance(answer, _BatchFailed) and not self._shares_in(answer):
                self._answers[name] = Signal.ALONE
            else:
                self._answers[name] = answer
            self._on_decided(name)

    def _shares_in(self, failure: _BatchFailed) -> bool:
        """Only if we asked for all of its ids too. Another caller's bad id must not fail us."""
        if id(failure) not in self._shares:
            self._shares[id(failure)] = failure, failure.names <= self._requests.keys()
        return self._shares[id(failure)][1]

    async def _admit(self, *, wait: bool) -> None:
        await self._shield.acquire(self._slot, wait=wait)
        self._capped = self._shield.strained

    async def _take_turns(self) -> None:
        if self._slot.granted and self._shield.strained and not self._capped:
            self._shield.release(self._slot)  # Redis has failed since, and the cap is lower.
        turns = self._turns.copy()
        try:
            if not self._slot.granted:  # Nobody is to wait for a batch that is in the queue.
                await self._admit(wait=False)
        except Overloaded:
            await self._report(turns, None)
            return
        process, policy = self._loads.process, self._policy
        turns = {name: turns[name] for name in self._requests if name in turns}  # As asked for.
        ids = [self._requests[name].args[0] for name in turns]
        held = _Held([*turns, *self._seats])
        held.function = policy.meter
        inside = scope.Scope(process.observers, held, self._slot)
        limit = self._loads.limit(policy, self._deadline)
        values = await run_loader(policy, (ids,), {}, inside, limit)
        self._shield.release(self._slot)
        if isinstance(values, Failed):
            if self._refreshing:
                log.warning("Refreshing %s failed: %s", policy.meter.name, describe(values.error))
            failure = _BatchFailed(*values)
            failure.names = turns.keys()
            await self._report(turns, dict.fromkeys(turns, failure))
            return
        by_name = dict(zip(turns, values, strict=True))
        for group in groups_of(turns):
            results = {name: encode(process, policy, by_name[name], inside) for name in group}
            await self._report({name: turns[name] for name in group}, results)

    async def _report(self, turns: dict[bytes, Turn], results: dict[bytes, Result] | None) -> None:
        for group in groups_of(turns):
            for name in group:
                result = results[name] if results else None
                resolve(self._turns.pop(name).report, result)
                self._answers[name] = result or Signal.AGAIN
            for name in group:
                await turns[name].settled

    def _leave(self) -> None:
        self._shield.release(self._slot)
        seats, self._seats = self._seats, {}
        for name, (load, seat) in seats.items():
            if not seat.cancel() and isinstance(turn := seat.result(), Turn):
                self._turns[name] = turn
            load.flight.leave()
        if self._turns:
            self._loads.tasks.spawn(self._hand_back())

    async def _hand_back(self) -> None:
        async for turn in paced(self._turns.values()):
            resolve(turn.report, None)
