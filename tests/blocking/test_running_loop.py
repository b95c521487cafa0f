"""A blocking call on a running loop never waits for what only that loop can do."""

import asyncio

import pytest

from asynccache import LockTimeout
from tests.blocking import helpers as blocking
from tests.helpers import Origin, cached_row, running, until


@pytest.fixture
def cache(make_cache):
    return make_cache(load_lease=60, load_timeout=5, max_loads=1)


@pytest.mark.parametrize("key", ["row:1", "another key, for which there is no permit"])
async def test_it_does_not_wait_for_a_load_of_that_loop(cache, key):
    origin = Origin()
    call, gate = await running(origin, cached_row(cache, origin)())
    assert cache.sync.get_or_load(key, lambda: 2, ttl=60, type=int | None) == 2
    gate.set()
    assert await call == 1


async def test_it_shares_the_load_of_a_thread(cache, threads):
    origin = blocking.Origin()
    row = blocking.cached_row(cache, origin)
    first, gate = origin.running(threads, row)
    cache.on_event(lambda event: event.kind == "coalesced" and gate.set())
    assert [row(), first.result(10), origin.loads] == [1, 1, 1]


async def test_it_stops_waiting_for_a_thread_that_waits_for_the_loop(make_cache, threads):
    cache, loop = make_cache(load_lease=0.3, load_timeout=10), asyncio.get_running_loop()
    origin = blocking.Origin()

    def loader():
        origin.query()
        return asyncio.run_coroutine_threadsafe(asyncio.sleep(0, 1), loop).result()

    first, gate = origin.running(threads, lambda: cache.sync.get_or_load("k", loader, ttl=60))
    gate.set()
    assert cache.sync.get_or_load("k", lambda: 2, ttl=60) == 2
    assert await asyncio.wrap_future(first) == 1


@pytest.mark.parametrize("blocks", [False, True])
async def test_a_lock_that_another_task_of_the_loop_holds_is_refused_at_once(cache, blocks):
    lock, done = cache.lock("a"), asyncio.Event()

    async def hold():
        lock.sync.acquire() if blocks else await lock.acquire()
        await done.wait()
        await lock.release()

    holder = asyncio.ensure_future(hold())
    await until(lambda: lock._holds)
    with pytest.raises(LockTimeout, match="would block"), cache.lock("a", wait=5):
        pass
    done.set()
    await holder
    assert not await lock.locked()


async def test_a_task_takes_its_lock_again_through_either_face(cache):
    async with cache.lock("a") as outer:
        with cache.lock("a", wait=0) as inner:
            assert inner.sync.owned() and inner.token == outer.token
    with cache.lock("a"):
        async with cache.lock("a", wait=0) as inner:
            assert await inner.owned()
    await outer.acquire()
    outer.sync.release()
    assert not await outer.locked()


def test_a_detached_loader_does_not_wait_for_the_loop_that_waits_for_it(make_cache):
    cache = make_cache(load_timeout=10)

    @cache.cached(60)
    async def inner() -> int:
        return 1

    @cache.cached(60, detach=True)
    def middle() -> int:
        return inner.sync()

    @cache.cached(60)
    async def outer() -> int:
        return middle()

    assert outer.sync() == 1
