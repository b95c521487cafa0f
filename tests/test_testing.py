"""`asynccache.testing`, as an application's tests use it."""

import asyncio
import subprocess
import sys
from datetime import timedelta

import pytest

from asynccache import Cache, CacheUnavailable, LocalTier, Misconfigured, testing
from tests.helpers import Origin, copied


@pytest.fixture
def box():
    with testing.sandbox(Cache()) as box:
        yield box


def cached_row(cache, origin, **options):
    @cache.cached(ttl=3600, key="row", jitter=0, **options)
    async def row():
        return await origin.query()

    return row


@pytest.mark.parametrize("local", [False, True])
async def test_advancing_the_clock_expires_an_entry(box, local):
    box.cache.configure("memory://", local=local)
    row = cached_row(box.cache, origin := Origin())
    await row()
    origin.version = 2
    box.advance(timedelta(minutes=59))
    assert await row() == 1
    box.advance(61)
    assert await row() == 2


async def test_settle_waits_for_a_refresh(box):
    row = cached_row(box.cache, origin := Origin(), stale_for=60)
    await row()
    origin.version = 2
    box.advance(3601)
    assert await row() == 1
    await box.settle()
    assert await row() == 2


async def test_advancing_the_clock_refills_a_limiter_and_sends_a_delayed_delete(box):
    cache = box.cache
    limiter = cache.rate_limiter("api", rate=1, per=3600)
    assert [bool(await limiter.hit("a")) for _ in range(2)] == [True, False]
    async with cache.invalidating("k", again_after=1800):
        pass
    await cache.set("k", "from a lagging replica", ttl=86_400)
    box.advance(3600)
    assert await limiter.hit("a")
    assert await cache.get("k") is None


async def test_advancing_the_clock_ends_the_lease_that_a_waiter_waits_for(box):
    async def take():
        async with box.cache.lock("job"):
            return "taken"

    await box.cache.lock("job", lease=3600, renew=False).acquire()
    waiter = asyncio.create_task(take())
    while not (await box.cache.held_locks())[0].waiters:
        await asyncio.sleep(0)
    box.advance(3601)
    assert await asyncio.wait_for(waiter, 10) == "taken"


async def test_an_outage(box):
    cache, origin = box.cache, Origin()
    row = cached_row(cache, origin)
    await row()
    await cache.set("kept", 1, ttl=60)
    origin.version = 2
    with box.outage():
        assert cache.status().redis == "down"
        assert await row() == 2
        assert await row.invalidate() is False
        assert (await cache.rate_limiter("api", rate=1, per=1).hit("a")).degraded
        with pytest.raises(CacheUnavailable):
            await cache.lock("job").acquire()
        await box.settle()
    assert cache.status().queued_invalidations == 0
    assert [await row(), await row(), await cache.get("kept")] == [2, 2, 1]
    assert origin.loads == 3


async def test_the_real_server_is_left_alone_and_comes_back(cache, url):
    await cache.set("k", "real", ttl=60)
    await cache.get("k")
    with testing.sandbox(cache):
        assert cache.stats()["get"].hits == 0
        cache.configure(url)  # As an application's start-up would.
        assert await cache.get("k") is None
        await cache.clear()
    assert await cache.get("k") == "real"


async def test_a_cache_with_no_url_has_none_afterwards():
    with testing.sandbox(cache := Cache()):
        assert await cache.set("k", 1, ttl=1)
    with pytest.raises(Misconfigured):
        await cache.get("k")


def test_the_fixture_gives_each_test_an_empty_cache(tmp_path):
    (tmp_path / "app.py").write_text("from asynccache import Cache\ncache = Cache()\n")
    (tmp_path / "conftest.py").write_text(
        "import app, asynccache.testing\nsandbox = asynccache.testing.fixture(app.cache)\n"
    )
    (tmp_path / "test_app.py").write_text(
        "import asyncio, pytest\n"
        "from app import cache\n"
        "@pytest.mark.parametrize('_', range(2))\n"
        "def test_without_naming_it(_):\n"
        "    assert asyncio.run(cache.incr('n', ttl=60)) == 1\n"
        "@pytest.mark.asyncio\n"
        "async def test_by_name(sandbox):\n"
        "    await cache.set('k', 1, ttl=60)\n"
        "    sandbox.advance(61)\n"
        "    assert await cache.get('k') is None\n"
    )
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"],
        cwd=tmp_path,
        capture_output=True,
    )
    assert b"3 passed" in done.stdout, done.stdout.decode()


@pytest.mark.parametrize(("staleness", "served"), [(0, 2), (60, 1)])
async def test_an_outage_treats_local_copies_as_a_real_one_does(box, staleness, served):
    box.cache.configure("memory://", local=LocalTier(max_staleness=staleness))
    row = cached_row(box.cache, origin := Origin())
    await row()
    origin.version = 2
    with box.outage():
        assert await row() == served
    assert await copied(box.cache, row) == 1
