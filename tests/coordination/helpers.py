"""Holders and waiters whose steps a test controls."""

import asyncio

import pytest

from asynccache._keys.names import stored_name
from tests.contract.test_cancellation import by_anyio, by_asyncio
from tests.helpers import until

both_cancellations = pytest.mark.parametrize("start", [by_asyncio, by_anyio])


async def forever():
    await asyncio.Event().wait()


class Holder:
    """A task that takes the lock and keeps it until told to finish."""

    def __init__(self, lock, start=by_asyncio):
        self.inside, self._done = asyncio.Event(), asyncio.Event()
        self.task, self.cancel = start(lambda: self._hold(lock))

    async def _hold(self, lock):
        async with lock:
            self.inside.set()
            await self._done.wait()

    async def entered(self):
        await until(lambda: self.inside.is_set() or self.task.done())
        if not self.inside.is_set():
            await self.task
        return self

    def leave(self):
        self._done.set()

    async def finish(self):
        await self.entered()
        self.leave()
        await self.ended()

    async def ended(self):
        done, _ = await asyncio.wait([self.task], timeout=10)
        assert done, "the holder goes on"
        if not self.task.cancelled():
            self.task.result()


async def holding(lock, start=by_asyncio):
    return await Holder(lock, start).entered()


async def queued(cache, waiters):
    """Wait until so many wait for the only lock that is held."""

    async def reached():
        return [held.waiters for held in await cache.held_locks()] == [waiters]

    await until(reached)


async def listening(cache):
    """Subscribe ahead of time, since a new subscription has every waiter look again."""
    engine = cache._lifetime.engine()
    engine.store.listen()
    await until(lambda: engine.waiting._subscribed)


def locks_of(cache):
    return cache._lifetime.engine().waiting.locks


async def remove(cache, name):
    """Free a lock behind its holder's back, as an eviction would."""
    locks, stored = locks_of(cache), stored_name(b"k", name)
    assert await locks.release(stored, await locks.holder(stored))


async def leave_dead_waiters(cache, name, count):
    """Fill the queue with the waiters of one process that will never answer."""
    stored, locks = stored_name(b"k", name), locks_of(cache)
    tokens = [b"dead-process-001%x" % number for number in range(count)]
    await asyncio.gather(*(locks.acquire(stored, token, 60, queue=True) for token in tokens))


def spy(target, method):
    """The list to which the arguments of each call of the method are appended from now on."""
    calls, original = [], getattr(target, method)

    def noting(*args, **kwargs):
        calls.append(args)
        return original(*args, **kwargs)

    setattr(target, method, noting)
    return calls
