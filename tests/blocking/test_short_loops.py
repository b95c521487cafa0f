"""A program that starts a loop for each request or job."""

import asyncio
import time

import pytest
from asgiref.sync import async_to_sync

from asynccache import Cache
from asynccache._api import borrowing
from tests.blocking.helpers import until
from tests.helpers import Origin, cached_row, running, total

each_runner = pytest.mark.parametrize(
    "run",
    [lambda view: asyncio.run(view()), lambda view: async_to_sync(view)()],
    ids=["asyncio.run", "async_to_sync"],
)


def connections(admin):
    return admin.info("stats")["total_connections_received"]


def after_some_loops(cache):
    for _ in range(3):
        asyncio.run(cache.get("connect"))
    return cache


async def use_everything(cache, id):
    origin = Origin()
    row = cached_row(cache, origin)

    @cache.cached(60, key="page:{id}")
    async def page(id: int) -> list[int | None]:
        return [await row(id)]

    assert [await page(id), await page(id), origin.loads] == [[1], [1], 1]
    origin.version = 2
    assert await row.invalidate(id) and await page(id) == [2]
    assert await cache.set("k", id, ttl=60) and await cache.get_many(["k", "l"]) == {"k": id}
    assert await cache.incr("n", ttl=60) == id + 1
    assert await cache.rate_limiter("api", rate=1000, per=1).hit("ann")
    assert await cache.bloom("ids", capacity=9).might_contain(id)
    async with cache.lock("a") as lock:
        assert await lock.owned()


@each_runner
def test_they_reuse_the_caches_own_connection(make_cache, own_server, run):
    cache, admin = after_some_loops(make_cache(own_server.url)), own_server.client()
    before = connections(admin)
    for id in range(10):

        async def view(id=id):
            await use_everything(cache, id)

        run(view)
    assert connections(admin) == before


@pytest.mark.parametrize("topology", ["sentinel", "cluster"])
def test_on_every_topology(make_cache, request, topology):
    cache = after_some_loops(make_cache(request.getfixturevalue(topology).url))
    for id in range(3):
        asyncio.run(use_everything(cache, id))
    assert cache.sync.get_many(["k", "n"]) == {"k": 2, "n": 3}
    with cache.lock("a"):
        assert cache.sync.get_or_load("l", lambda: 1, ttl=60) == cache.sync.get("l") == 1


def test_a_loop_that_lasts_gets_a_connection_of_its_own(make_cache, own_server, monkeypatch):
    cache = after_some_loops(make_cache(own_server.url))

    async def serve():
        for id in range(20):
            await use_everything(cache, id)
        monkeypatch.setattr(borrowing, "own", None)
        await use_everything(cache, 20)

    asyncio.run(serve())


def test_a_loop_keeps_borrowing_until_a_cancelled_write_is_undone(make_cache, proxy, monkeypatch):
    cache = after_some_loops(make_cache(proxy.url, redis_timeout=10))
    monkeypatch.setattr(borrowing, "_OPERATIONS", 1)

    async def view():
        proxy.hold()
        taking = asyncio.ensure_future(cache.lock("held back").acquire())
        await proxy.until_held(b"held back")
        taking.cancel()
        await asyncio.wait([taking])
        # The release's script. On a new connection, it would wait behind the held greeting.
        await proxy.until_held(b"return held")
        proxy.release()

    asyncio.run(view())
    until(lambda: not cache.sync.held_locks())


def test_they_keep_the_local_tier(make_cache):
    cache = make_cache(local=True)
    row = cached_row(cache, Origin())
    until(lambda: asyncio.run(row()) and total(cache, "local_hits") >= 5)


@each_runner
@pytest.mark.parametrize("loops_before", [False, True])
@pytest.mark.parametrize("query_has_begun", [False, True])
def test_a_refresh_finishes(make_cache, run, loops_before, query_has_begun):
    cache, origin = make_cache(load_lease=60), Origin()
    cached_row(cache, origin, ttl=0.001, stale_for=60).sync()
    time.sleep(0.005)
    origin.version, row = 2, cached_row(cache, origin, stale_for=60)

    async def view():
        return await ((await running(origin, row()))[0] if query_has_begun else row())

    if loops_before:
        after_some_loops(cache)
    assert run(view) == 1
    assert cache.sync.get("row:1", type=int | None) == 2


@pytest.mark.parametrize("ending", ["load_timeout", "aclose"])
def test_a_refresh_that_hangs_does_not_keep_the_loop(url, namespace, ending):
    cache, origin = Cache(url, namespace=namespace, redis_timeout=0.3), Origin()
    cached_row(cache, origin, ttl=0.001, stale_for=60).sync()
    time.sleep(0.005)
    row = cached_row(cache, origin, stale_for=60, load_timeout=None if ending == "aclose" else 0.3)

    async def view():
        origin.hold(2)
        assert await row() == 1
        await origin.held()
        if ending == "aclose":
            await cache.aclose()

    asyncio.run(view())
    assert origin.loads == (2 if ending == "aclose" else 3) and not cache.status().running_loads
    cache.sync.close()


def test_a_filter_repairs_itself(make_cache, monkeypatch):
    monkeypatch.setattr("asynccache._bloom.filter._LOOK_AGAIN_AFTER", 0.05)
    monkeypatch.setattr("asynccache._bloom.filter._LET_WRITERS_COMMIT", 0.1)
    known = after_some_loops(make_cache()).bloom("ids", capacity=100, source=lambda: [1])
    until(lambda: asyncio.run(known.might_contain_many([1, 2])) == [True, False], timeout=30)
