"""Ways to put racing calls in order without sleeping."""

import asyncio

from asynccache._core.waiters import State
from asynccache._keys.names import EVERYTHING
from asynccache._store.redis.backend import RedisBackend

STORES = ["memory", "redis", "sentinel", "cluster"]


class Origin:
    """A database with one versioned row, whose queries a test can hold back.

    A query reads the row first and is held afterwards, as a slow one with a snapshot would be.
    """

    def __init__(self):
        self.version = 1
        self.loads = 0
        self.error = None
        self._holding = 0
        self._held = asyncio.Queue()

    async def query(self, *args):
        self.loads += 1
        seen, error = self.version, self.error
        if self._holding:
            self._holding -= 1
            self._held.put_nowait(gate := asyncio.Event())
            await gate.wait()
        if error:
            raise error
        return seen

    def hold(self, queries=1):
        """Hold the next few queries."""
        self._holding = queries

    async def held(self):
        """Wait until a query is held. Returns the event that lets it finish."""
        async with asyncio.timeout(10):
            return await self._held.get()


async def until(condition, timeout=10):
    """Wait for something that no event announces, such as a key's expiry."""
    async with asyncio.timeout(timeout):
        while not (await met if asyncio.iscoroutine(met := condition()) else met):
            await asyncio.sleep(0.002)


def total(cache, counter):
    return sum(getattr(stats, counter) for stats in cache.stats().values())


async def joined(cache, call):
    """Start `call`, and return its task once it has joined a running load."""
    # An eager task that was started for us may have joined already.
    eager = asyncio.get_running_loop().get_task_factory() and not asyncio.iscoroutine(call)
    before = 0 if eager else total(cache, "coalesced")
    task = asyncio.ensure_future(call)
    await until(lambda: total(cache, "coalesced") > before)
    return task


def waited_for(cache):
    """The entries for which callers in this loop wait for another process's load."""
    loads = cache._lifetime.engine().table.loads
    return {
        name
        for load in loads
        if load.state is State.WAITING and load.waiters
        for name in load.entries
    }


async def sleeping(cache):
    """Wait until a caller of this cache waits for another's lease, and will hear of its end."""
    table = cache._lifetime.engine().table
    await until(
        lambda: (
            table.subscribed
            and waited_for(cache)
            and not any(load.state in (State.CLAIMING, State.READING) for load in table.loads)
        )
    )


async def settled(cache):
    """Wait for the cache's background work."""
    await cache._lifetime.engine().idle(timeout=10)


async def elsewhere(call):
    """Run `call` on another loop, whose loads and connections are its own, as a process's are.

    Unlike a second cache, this also shares a `memory://` store.
    """
    return await asyncio.to_thread(asyncio.run, call)


async def running(origin, call):
    """Start `call`, and return its task and the gate of its query once that is held."""
    origin.hold()
    task = asyncio.ensure_future(call)
    return task, await origin.held()


async def outcomes(calls):
    """The result or error of each call."""
    async with asyncio.timeout(30):
        return await asyncio.gather(*calls, return_exceptions=True)


def alike(errors, error):
    """Whether each is `error`, or the copy of it that a caller gets who shared its load."""
    return all(type(each) is type(error) and each.args == error.args for each in errors)


async def soon(call):
    """Await a call that must not wait for a lease to run out, where leases last a minute."""
    async with asyncio.timeout(10):
        return await call


def cached_row(cache, origin, ttl=60, **options):
    """The origin's row as a cached function, under the key `row:{id}` and the tag `rows`."""

    @cache.cached(ttl, **{"key": "row:{id}", "tags": ["rows"], **options})
    async def row(id: int = 1) -> int | None:
        return await origin.query(id)

    return row


class BatchedRow:
    """`cached_row`, made of `cached_many`. Each call is a batch of one."""

    def __init__(self, cache, origin, ttl=60, *, exists=None, fallback=None, **options):
        async def rows(id: list[int]) -> dict[int, int | None]:
            return {id[0]: await origin.query(id[0])}

        self._rows = rows = cache.cached_many(
            ttl,
            over="id",
            exists=exists and (lambda ids: [exists(ids[0])]),
            fallback=fallback and (lambda ids: {ids[0]: fallback(ids[0])}),
            **{"key": "row:{id}", "tags": ["rows"], **options},
        )(rows)
        self.invalidate_all = rows.invalidate_all

    async def __call__(self, id=1):
        return (await self._rows([id])).get(id)

    async def refresh(self, id=1):
        return (await self._rows.refresh([id])).get(id)

    async def uncached(self, id=1):
        return (await self._rows.uncached([id])).get(id)

    async def invalidate(self, id=1):
        return await self._rows.invalidate([id])

    async def set(self, value, id=1):
        return await self._rows.set(value, id)


def record(cache):
    """The list to which the cache's events are appended from now on."""
    events = []
    cache.on_event(events.append)
    return events


def kinds(events, prefix=""):
    return [event.kind for event in events if event.kind.startswith(prefix)]


async def subscribed(cache):
    """Wait until the cache's tier hears of changes, so that it is not emptied under a test."""
    lifetime = cache._lifetime
    lifetime.engine()
    local = lifetime.local
    await until(local.version)
    if isinstance(lifetime.backend, RedisBackend) and not local.is_leased:
        await until(lambda: EVERYTHING in local._dropped)


async def state(cache, redis):
    """Wait until the cache believes Redis to be "up", "full" or "down"."""
    await until(lambda: cache.status().redis == redis)


async def delivered(cache):
    await until(lambda: not cache.status().queued_invalidations)


def without_suspending(call):
    """The result of a coroutine that must finish in its first step."""
    try:
        call.send(None)
    except StopIteration as done:
        return done.value
    call.close()
    raise AssertionError("the call suspended")


async def copied(cache, call):
    """Repeat `call()` until the local tier answers it, and return that answer.

    The echo of this process's own write may drop the first copy.
    """
    async with asyncio.timeout(10):
        while True:
            before = total(cache, "local_hits")
            value = await call()
            if total(cache, "local_hits") > before:
                return value
