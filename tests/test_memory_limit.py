"""`memory://` stays within its size, and what it evicts breaks no promise."""

import asyncio
import gc
import random
import tracemalloc

import pytest

from asynccache import Cache, CacheUnavailable, LockTimeout
from tests.helpers import Origin, cached_row, elsewhere, running, soon, total

LIMIT = 256 * 1024


@pytest.fixture
def url():
    return "memory://?max_size=256KiB"


def table_of(cache):
    return cache._lifetime.backend.table


async def flood(cache, start=0, count=600, **options):
    """Write several times the limit."""
    for id in range(start, start + count):
        assert await cache.set(f"flood:{id}", "x" * 1000, ttl=600, **options)


@pytest.mark.parametrize(
    ("url", "size"),
    [
        ("memory://", 128 * 2**20),
        ("MEMORY:///?max_size=256MiB", 256 * 2**20),
        ("memory://?max_size=1.5gb", 1_500_000_000),
        ("memory://?max_size=64 kib", 65_536),
        ("memory://?max_size=100000", 100_000),
    ],
)
async def test_the_url_gives_the_limit(cache, size):
    (check,) = await cache.diagnose()
    assert f"holds 0 of at most {size:,} bytes" in check.detail


@pytest.mark.parametrize(
    "rest",
    ["host", "?maxsize=1GB", *(f"?max_size={s}" for s in ["", "256", "-1GB", "9000,5GB", "1XB"])],
)
def test_a_bad_url_shows_a_good_one(rest):
    with pytest.raises(ValueError, match="256MiB"):
        Cache(f"memory://{rest}")


async def test_the_least_recently_used_entry_goes_first(cache):
    await cache.set("hot", 1, ttl=1000, tags=["hot"])
    await cache.set("cold", 1, ttl=9000)
    for start in range(0, 600, 50):
        await flood(cache, start, 50)
        assert await cache.get("hot") == 1
    assert await cache.get("cold") is None
    assert len(await cache.get_many(f"flood:{id}" for id in range(500, 600))) == 100


WRITES = {
    "small": lambda cache, id: cache.set(f"k{id}", id, ttl=600),
    "large": lambda cache, id: cache.set(f"k{id}", "x" * 20_000, ttl=600),
    "long keys": lambda cache, id: cache.set(f"{id:0200}", id, ttl=600),
    "one key": lambda cache, id: cache.set("k", id, ttl=600 + id, tags=[f"t{id}"]),
    "tags": lambda cache, id: cache.set(f"k{id}", id, ttl=600, tags=[f"a{id}", f"b{id}", "c"]),
    "loads": lambda cache, id: cache.get_or_load(f"k{id}", Origin().query, ttl=600, tags=[f"{id}"]),
    "counters": lambda cache, id: cache.incr(f"k{id}", ttl=600),
    "buckets": lambda cache, id: cache.rate_limiter("api", rate=1, per=600).hit(f"client{id}"),
}


@pytest.mark.parametrize("kind", WRITES)
async def test_the_memory_that_it_really_takes_is_within_the_limit(make_cache, kind):
    cache, limit = make_cache("memory://?max_size=1MiB"), 2**20
    tracemalloc.start()
    try:
        for id in range(4000):
            await WRITES[kind](cache, id)
        table = table_of(cache)
        gc.collect()
        before, _ = tracemalloc.get_traced_memory()
        table.__init__(table.now, limit)
        freed = before - tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert limit / 3 < freed < limit * 1.02


async def test_copies_go_before_everything_else(cache):
    await cache.set("session", "mine", ttl=600, tags=["sessions"], durable=True)
    await cache.incr("count", ttl=600)
    limiter, known = cache.rate_limiter("api", rate=1, per=600), cache.bloom("ids", capacity=10)
    assert (await limiter.hit("someone")).allowed
    await known.rebuild([1])
    await flood(cache)
    assert await cache.get("session") == "mine"
    assert await cache.incr("count", ttl=600) == 2
    assert not (await limiter.hit("someone")).allowed
    assert await known.might_contain_many([1, 2]) == [True, False]


async def test_durable_values_give_way_only_to_their_like(cache, caplog):
    await flood(cache, durable=True)
    assert caplog.text.count("max_size") == 1
    keys, origin = [f"flood:{id}" for id in range(600)], Origin()
    kept = await cache.get_many(keys)
    assert list(kept) == keys[-len(kept) :]
    row = cached_row(cache, origin, tags=["row:{id}"])
    assert await soon(asyncio.gather(*map(row, range(500)))) == [1] * 500
    assert await cache.get_many(keys) == kept
    assert await cache.set("new", 1, ttl=600, tags=["a", "b", "c"], durable=True)
    assert await cache.get("new") == 1
    assert table_of(cache).size <= LIMIT


@pytest.mark.parametrize("durable", [False, True])
async def test_a_lock_a_lease_and_the_tags_of_a_running_load_stay(make_cache, durable):
    cache, origin = make_cache(load_lease=60), Origin()
    row = cached_row(cache, origin)
    load, gate = await running(origin, row())

    async def try_the_lock():
        async with cache.lock("order", wait=0):
            pass

    async with cache.lock("order") as lock:
        await flood(cache, durable=durable)
        with pytest.raises(LockTimeout):
            await elsewhere(try_the_lock())
        assert (await cache.inspect("row:1")).loading
        fence = lock.token
    await cache.invalidate("flood:599")
    gate.set()
    assert (await load, await row(), origin.loads) == (1, 1, 1)
    async with cache.lock("order") as lock:
        assert lock.token > fence


async def test_a_rebuild_keeps_what_was_added_before_a_flood(cache):
    known = cache.bloom("ids", capacity=10)
    await known.rebuild([1])
    await known.add(2)
    await flood(cache, durable=True)
    assert await known.might_contain_many([1, 2, 3]) == [True] * 3
    await known.rebuild([1])
    assert await known.might_contain_many([1, 2, 3]) == [True, True, False]


async def test_what_cannot_fit_is_refused_and_evicts_nothing(cache):
    await cache.set("small", 1, ttl=600)
    await cache.set("copy", "old", ttl=600)
    await cache.set("durable", "old", ttl=600, durable=True)
    huge = "x" * LIMIT

    @cache.cached(600)
    async def page() -> str:
        return huge

    assert await soon(asyncio.gather(page(), page(), elsewhere(page()))) == [huge] * 3
    assert total(cache, "hits") == 0
    assert not await cache.set_many({"copy": huge, "beside": 1}, ttl=600)
    assert not await cache.set("durable", huge, ttl=600, durable=True)
    with pytest.raises(CacheUnavailable, match="max_size"):
        await cache.add("another", huge, ttl=600)
    with pytest.raises(CacheUnavailable, match="max_size"):
        await cache.bloom("ids", capacity=10**6).rebuild([1])
    found = await cache.get_many(["small", "copy", "durable", "beside"])
    assert found == {"small": 1, "durable": "old", "beside": 1}
    assert cache.status().redis == "up"


async def test_a_filter_that_outgrows_the_store_says_maybe(make_cache):
    known = make_cache("memory://?max_size=16KiB").bloom("ids", capacity=1000)
    await known.rebuild([])
    await known.add(*range(2000))
    assert all(await known.might_contain_many(range(2001)))


@pytest.mark.parametrize("seed", range(3))
async def test_no_eviction_undoes_an_invalidation(make_cache, seed):
    cache, choose, current = make_cache("memory://?max_size=16KiB"), random.Random(seed), {}
    hits = 0
    for step in range(3000):
        key, tag = f"k{choose.randrange(30)}", f"t{choose.randrange(10)}"
        if (dice := choose.random()) < 0.4:
            stored = await cache.set(key, step, ttl=600, tags=[tag], durable=dice < 0.05)
            assert stored
            current[key] = step, tag
        elif dice < 0.5:
            await cache.invalidate_tags(tag)
            current = {key: it for key, it in current.items() if it[1] != tag}
        elif (found := await cache.get(key)) is not None:
            assert found == current[key][0]
            hits += 1
        assert table_of(cache).size <= 16 * 1024
    assert hits > 100
