"""The writer's side of never-stale copies: a change is over once no other process has a copy.

    writer:  changes Redis ... announces ............................. returns
    holder:                              drops its copies, acknowledges
    holder that is frozen or cut off:    its lease ends

`follower.py` is the other side.
"""

import asyncio
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from asynccache._store.redis.jobs import Job
from asynccache._store.redis.registry import NOTICE, Registry, registry_script
from asynccache._store.redis.scripts import Topics
from asynccache._support.batcher import Batcher
from asynccache._support.clock import monotonic
from asynccache._support.errors import CacheError, CacheUnavailable
from asynccache._support.tasks import Tasks, resolve

_ANNOUNCE = registry_script("tier_announce")
CLOSED: CacheError = CacheUnavailable("The cache was closed before this change was confirmed")

Request = tuple[Sequence[bytes], asyncio.Future[CacheError | None]]


class _Announcement:
    def __init__(self) -> None:
        self.acknowledged: set[bytes] = set()
        self.ends: dict[bytes, float] = {}
        """Of the leases of those who have not."""
        self.heard_all = True
        """False once the subscription has been renewed, which may have lost acknowledgements."""
        self.woken: asyncio.Future[None] | None = None

    def wake(self) -> None:
        if self.woken:
            resolve(self.woken, None)


class Announcer:
    """One loop's. The changes of one turn share an announcement."""

    def __init__(
        self, registry: Registry, topics: Topics, tasks: Tasks, listen: Callable[[], None]
    ) -> None:
        """`listen` subscribes to `channel`."""
        self._id = os.urandom(8).hex().encode()
        self.channel = topics.private(self._id)
        self._registry = registry
        self._known = registry.known
        self._topics = topics
        self._listen = listen
        self._tasks = tasks
        self._requests = Batcher(self._tasks, self._announce_all, self._cancelled)
        self._homes = list(registry.homes)
        """The one that answered last is first."""
        self._asking = False
        self._made = 0
        self._running: dict[bytes, _Announcement] = {}

    async def run(self, job: Job) -> list[Any]:
        """Run a change. Where no holder is known, now and then ask in the same round trip."""
        known, now = self._known, monotonic()
        if now + NOTICE / 2 < known.alone_until or known.identities or self._asking:
            return (await self._registry.run(job))[0]
        self._asking, home = True, self._homes[0]
        try:
            outcomes, (row,) = await self._registry.run(job, self._job(home, b""))
        finally:
            self._asking = False
        if not isinstance(row, CacheError):
            self._registry.learn(home, now, row)
        return outcomes

    async def reach(self, names: Sequence[bytes], outcomes: list[Any]) -> list[Any]:
        """Wait until no other tier serves what was changed. Returns the outcomes, or an error."""
        if monotonic() < self._known.alone_until:
            return outcomes
        changed = [n for n, it in zip(names, outcomes, strict=True) if _is_a_change(it)]
        if not changed:
            return outcomes
        done: asyncio.Future[CacheError | None] = self._tasks.loop.create_future()
        self._requests.add((changed, done), len(changed))
        error = await done
        return [error if _is_a_change(it) else it for it in outcomes] if error else outcomes

    def on_acknowledgement(self, text: bytes) -> None:
        number, _, holder = text.partition(b" ")
        if announcement := self._running.get(number):
            announcement.acknowledged.add(holder)
            if announcement.ends.pop(holder, None) and not announcement.ends:
                announcement.wake()

    def on_subscribed(self) -> None:
        for announcement in self._running.values():
            announcement.heard_all = False
            announcement.wake()

    def _job(self, home: int, text: bytes) -> Job:
        return self._registry.job(_ANNOUNCE, home, self._known.own, self._topics.holders, text)

    async def _announce_all(self, requests: list[Request]) -> None:
        self._made += 1
        number, error = b"%d" % self._made, None
        self._running[number] = announcement = _Announcement()
        try:
            await self._announce(announcement, number, [n for names, _ in requests for n in names])
        except CacheError as failure:
            error = failure
        finally:
            del self._running[number]
        for _, done in requests:
            resolve(done, error)

    def _cancelled(self, requests: list[Request]) -> None:
        for _, done in requests:
            resolve(done, CLOSED)

    async def _announce(self, it: _Announcement, number: bytes, names: list[bytes]) -> None:
        ends = await self._send(number, names)
        it.ends = {holder: end for holder, end in ends.items() if holder not in it.acknowledged}
        while it.ends:
            self._listen()
            if it.heard_all:
                it.woken = self._tasks.loop.create_future()
                timer = self._tasks.loop.call_later(min(it.ends.values()) - monotonic(), it.wake)
                try:
                    await it.woken
                finally:
                    timer.cancel()
            else:
                it.heard_all = True
                with suppress(CacheError):  # The first one stands, and so do its leases' ends.
                    await self._send(number, names)
            now = monotonic()
            it.ends = {holder: end for holder, end in it.ends.items() if end > now}

    async def _send(self, number: bytes, names: list[bytes]) -> dict[bytes, float]:
        for home in list(self._homes):
            head = b"%d %b %b %b" % (home, self._known.own, self._id, number)
            job, now = self._job(home, b"\n".join((head, *names))), monotonic()
            ((row,),) = await self._registry.run(job._replace(last=True))
            if not isinstance(row, CacheError):
                return self._registry.learn(home, now, row)
            self._homes.remove(home)
            self._homes.append(home)
        raise row


def _is_a_change(outcome: object) -> bool:
    """A delete gives an identity, and a write True or a total."""
    return not (outcome is None or outcome is False or isinstance(outcome, CacheError))
