"""Only its ttl or the user's own invalidation removes a durable value."""

import asyncio

import pytest

from asynccache._keys.names import EVERYTHING, entry_name, tag_name
from asynccache._store.protocols import NO_DURABLES
from tests.helpers import elsewhere, settled


async def five():
    return 5


WRITES = {
    "incr": lambda cache: cache.incr("k", 5, ttl=60),
    "add": lambda cache: cache.add("k", 5, ttl=60),
    "compare_and_set": lambda cache: cache.compare_and_set("k", None, 5, ttl=60),
    "set": lambda cache: cache.set("k", 5, ttl=60, tags=["t"], durable=True),
    "set_many": lambda cache: cache.set_many({"k": 5}, ttl=60, durable=True),
    "get_or_load": lambda cache: cache.get_or_load("k", five, ttl=60, durable=True),
}
each_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


async def on_its_own_account(cache, name):
    """An invalidation that the library decides on, as when its queue overflows."""
    lifetime = cache._lifetime
    assert await lifetime.invalidator.invalidate(lifetime.engine().site, [name], NO_DURABLES)


@each_write
@pytest.mark.parametrize("how", ["key", "clear"])
async def test_the_user_can_remove_it(cache, write, how):
    await write(cache)
    assert await (cache.invalidate("k") if how == "key" else cache.clear())
    assert await cache.get("k") is None
    assert await cache.incr("k", ttl=60) == 1


async def test_the_user_can_remove_it_by_tag_after_the_library_has_spared_it(cache):
    await WRITES["set"](cache)
    await on_its_own_account(cache, tag_name("t"))
    await cache.set("renews the tag", 0, ttl=60, tags=["t"])
    assert await cache.incr("k", ttl=60) == 6
    await cache.invalidate_tags("t")
    assert await cache.get("k") is None


@each_write
async def test_the_library_spares_it_and_nothing_else(cache, write):
    await write(cache)
    for name in (EVERYTHING, tag_name("t"), entry_name("copy")):
        await cache.set("copy", 1, ttl=60, tags=["t"])
        await on_its_own_account(cache, name)
        await on_its_own_account(cache, entry_name("k"))
        assert await cache.get_many(["k", "copy"]) == {"k": 5}
        await cache.set("renews the tags", 0, ttl=60, tags=["t"])
        assert await cache.get_many(["k", "copy"]) == {"k": 5}
    assert not await cache.add("k", 0, ttl=60)
    assert await cache.compare_and_set("k", 5, 6, ttl=60)
    assert await cache.incr("k", ttl=60) == 7


async def test_a_value_becomes_durable_when_it_is_counted_and_keeps_its_ttl(cache):
    await cache.set("k", 41, ttl=50)
    assert await cache.incr("k", ttl=600) == 42
    await on_its_own_account(cache, EVERYTHING)
    found = await cache.inspect("k")
    assert (await cache.get("k"), found.tags) == (42, ())
    assert 40 < found.fresh_for <= 50


async def test_a_durable_write_that_is_refused_leaves_the_old_value(make_cache):
    cache = make_cache(max_value_size=100)
    await cache.set("k", "old", ttl=60, durable=True)
    for durable in (True, False):
        assert await cache.set("k", "x" * 200, ttl=60, durable=durable) is False
        assert await cache.get("k") == "old"


async def test_bypass_does_not_turn_it_into_a_delete(cache):
    with cache.bypass():
        assert await cache.set("k", 1, ttl=60, durable=True)
    assert await cache.get("k") == 1


@pytest.mark.parametrize("durable", [True, False])
async def test_a_cancelled_set_does_not_erase_later_writes(cache, durable):
    await cache.get("connect")
    for steps in range(1, 12):
        call = asyncio.ensure_future(cache.set(key := f"k{steps}", 0, ttl=60, durable=durable))
        for _ in range(steps):
            await asyncio.sleep(0)
        call.cancel()
        await asyncio.wait([call])
        assert cache.status().queued_invalidations == 0
        assert await cache.set(key, "later", ttl=60)
        await settled(cache)
        assert await elsewhere(cache.get(key)) == "later"


async def test_a_large_set_many_that_is_cancelled_does_not_erase_later_writes(cache):
    keys = [f"k{n}" for n in range(5000)]
    call = asyncio.ensure_future(cache.set_many(dict.fromkeys(keys, 0), ttl=60))
    while await cache.get("k0") is None:
        await asyncio.sleep(0)
    call.cancel()
    await asyncio.wait([call])
    assert await cache.set_many(later := dict.fromkeys(keys[::50], "later"), ttl=60)
    await settled(cache)
    assert await cache.get_many(later) == later


@pytest.mark.parametrize("durable", [True, False])
async def test_a_queued_invalidation_does_not_erase_a_later_write(cache, durable):
    background = cache._lifetime.invalidator.background
    wake, background.wake = background.wake, lambda: None
    cache.invalidate_soon("k")
    background.wake = wake
    assert await cache.set("k", 1, ttl=60, durable=durable)
    await asyncio.to_thread(cache.invalidate_sync, "another")
    assert await cache.get("k") == 1


async def test_durable_must_be_a_flag(cache):
    with pytest.raises(TypeError, match="durable must be True or False"):
        await cache.set("k", 1, ttl=60, durable="yes")
