"""The read path for many entries at once. It is `reader.py`, with a `Squadron` for a flight."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from asynccache._core import scope
from asynccache._core.attempt import Failed, Loaded, Private, Result
from asynccache._core.load import Loads, Signal
from asynccache._core.local import Copies
from asynccache._core.lookup import Found
from asynccache._core.policy import Policy, Request
from asynccache._core.reader import value_of
from asynccache._core.squadron import Squadron, Wants
from asynccache._keys.names import Tags
from asynccache._store.protocols import Want
from asynccache._support.errors import CacheUnavailable, LoadTimeout, Overloaded
from asynccache._support.tasks import groups_of, in_groups, paced
from asynccache._values.codec import ABSENT


class Part(NamedTuple):
    id: Any
    tags: Tags


class Many:
    """One call. The policy's loader and hooks take a list of ids, and give a list in that order."""

    def __init__(
        self, loads: Loads, policy: Policy, parts: dict[bytes, Part], detach: bool
    ) -> None:
        self._loads = loads
        self._policy = policy
        self._parts = parts
        self._detach = detach
        self._began = loads.clock
        self._deadline = loads.tasks.loop.time() + loads.timeout_of(policy)
        self._found: dict[bytes, Found] = {}
        self._values: dict[bytes, Any] = {}

    async def get(self) -> dict[bytes, Any]:
        policy, values, cache = self._policy, self._values, self._loads.process.observers
        within = scope.current.get()
        if own := [name for name in self._parts if within and within.bypasses(cache, name)]:
            values |= zip(own, await policy.loader(self._ids(own)), strict=True)
        if copies := self._loads.process.copies:
            await self._read_copies(copies)

        stale, missed = await self._read([name for name in self._parts if name not in values])
        if missed and policy.exists:
            answers = await policy.exists(self._ids(missed))
            refused = {name for name, yes in zip(missed, answers, strict=True) if not yes}
            for name in refused:
                policy.meter.record("refused")
                values[name] = None
            missed = [name for name in missed if name not in refused]

        refreshes: Wants = dict.fromkeys(stale, Want.REFRESH)
        if refreshes and self._detach:
            self._loads.tasks.spawn(self._fly(refreshes), inherit=True)
            refreshes = {}
        await self._load(refreshes | dict.fromkeys(missed, Want.MISS))
        return values

    async def refresh(self) -> dict[bytes, Any]:
        within, cache = scope.current.get(), self._loads.process.observers
        if within and any(within.bypasses(cache, name) for name in self._parts):
            return await self.get()
        self._loads.revoke(self._parts)
        await self._load(dict.fromkeys(self._parts, Want.FORCE))
        return self._values

    async def _read_copies(self, copies: Copies) -> None:
        async for name in paced(self._parts):
            value = copies.serve(name, self._parts[name].tags, self._policy.serializer)
            if value is not ABSENT:
                self._policy.meter.record("local_hit")
                self._values[name] = value

    async def _read(self, names: list[bytes]) -> tuple[list[bytes], list[bytes]]:
        """Take the values that may be served. Returns the stale names and the missed ones."""
        stale, missed = [], []
        async for name, found in self._find(names):
            if found.expired_for >= self._policy.expiry.stale_for:
                self._policy.meter.record("miss")
                missed.append(name)
                continue
            self._values[name] = found.value
            self._policy.meter.record("hit" if found.expired_for < 0 else "stale_hit")
            if found.expired_for >= 0:
                stale.append(name)
        return stale, missed

    async def _find(self, names: list[bytes]) -> AsyncIterator[tuple[bytes, Found]]:
        find, parts, serializer = self._loads.lookup.find, self._parts, self._policy.serializer
        for group in groups_of(names):
            entries = await in_groups(lambda name: find(name, parts[name].tags, serializer), group)
            for name, found in zip(group, entries, strict=True):
                self._found[name] = found
                yield name, found

    async def _load(self, wants: Wants) -> None:
        while wants:
            detach = self._detach and Want.FORCE not in wants.values()
            answers = await (self._fly_detached(wants) if detach else self._fly(wants))
            again: Wants = {}
            failures: dict[bytes, Failed] = {}
            async for name in paced(wants):
                answer, refreshing = answers[name], wants[name] is Want.REFRESH
                if isinstance(answer, Private) or (
                    isinstance(answer, Loaded) and not (refreshing and answer.degraded)
                ):
                    self._values[name] = value_of(self._policy, answer)
                elif isinstance(answer, Failed) and not refreshing:
                    failures[name] = answer
                elif not refreshing:
                    again[name] = None if answer is Signal.ALONE else wants[name]
            await self._recover(failures)
            wants = await self._still_missing(again)

    async def _still_missing(self, wants: Wants) -> Wants:
        names = [name for name, want in wants.items() if want is Want.MISS]
        async for name, found in self._find(names):
            if found.expired_for < self._policy.expiry.stale_for:
                self._values[name] = found.value
                del wants[name]
        return wants

    async def _recover(self, failures: dict[bytes, Failed]) -> None:
        """As `Reader._recover`. One error that cannot be covered fails the whole call."""
        policy, unanswered = self._policy, []
        for name, failure in failures.items():
            found, error = self._found.get(name), failure.error
            if isinstance(error, Overloaded):
                policy.meter.record("shed")
            if found and policy.serves_stale_on(error, found.expired_for):
                policy.meter.record("stale_hit")
                self._values[name] = found.value
            elif found and policy.fallback and isinstance(error, Overloaded | LoadTimeout):
                unanswered.append(name)
            else:
                raise error.with_traceback(failure.traceback)
        if unanswered and policy.fallback:
            if within := scope.current.get():
                within.degrade()
            values = await policy.fallback(self._ids(unanswered))
            self._values |= zip(unanswered, values, strict=True)

    async def _fly_detached(self, wants: Wants) -> dict[bytes, Result | Signal]:
        flying = self._loads.tasks.spawn(self._fly(wants), inherit=True)
        await asyncio.wait([flying])
        if flying.cancelled():  # Raising that would look as if the caller had been.
            raise CacheUnavailable(
                "The load was cancelled: the cache was closed, or the loader awaited something "
                "that was cancelled"
            )
        return flying.result()

    async def _fly(self, wants: Wants) -> dict[bytes, Result | Signal]:
        requests = {}
        async for name in paced(wants):
            id, tags = self._parts[name]
            requests[name] = Request(self._policy, name, tags, (id,), {})
        heads = {name: self._found[name].head for name in wants if name in self._found}
        squadron = Squadron(self._loads, self._policy, requests, self._deadline)
        return await squadron.fly(wants, heads, self._began)

    def _ids(self, names: Sequence[bytes]) -> list[Any]:
        return [self._parts[name].id for name in names]
