"""`touch`, `remove`, `incr` of a counter that must exist, and values that never expire."""

import asyncio
import math

import pytest

from asynccache import Cache
from asynccache._keys.names import EVERYTHING
from asynccache.testing import sandbox
from tests.contract.test_durable import on_its_own_account
from tests.helpers import Origin, cached_row, running


async def life(cache, key="k"):
    return (await cache.inspect(key)).fresh_for


@pytest.mark.parametrize("durable", [False, True])
async def test_touch_changes_only_the_expiry(cache, durable):
    assert not await cache.touch("k", ttl=60) and await cache.get("k") is None
    await cache.set("k", (1, b"x"), ttl=600, tags=["t"], durable=durable)
    assert await cache.touch("k", ttl="1d") and 86_000 < await life(cache) < 86_401
    assert await cache.touch("k", ttl=300) and await life(cache) < 301
    assert await cache.get("k") == (1, b"x") and (await cache.inspect("k")).tags == ("t",)
    await on_its_own_account(cache, EVERYTHING)
    assert await cache.touch("k", ttl=60) is durable
    await cache.invalidate_tags("t")
    assert not await cache.touch("k", ttl=60)


async def test_touch_loses_no_increment(cache):
    await cache.incr("k", ttl=60)
    calls = (
        call for _ in range(10) for call in (cache.incr("k", ttl=60), cache.touch("k", ttl=90))
    )
    assert all(await asyncio.gather(*calls)) and await cache.get("k") == 11


async def test_one_caller_removes_a_value(cache):
    await cache.add("k", None, ttl=60)
    assert sum(await asyncio.gather(*(cache.remove("k") for _ in range(10)))) == 1
    assert await cache.get("k", "gone") == "gone"


async def test_an_invalidated_value_does_not_count_as_removed(cache):
    await cache.set("k", 1, ttl=60, tags=["t"])
    await cache.invalidate_tags("t")
    assert not await cache.remove("k")


async def test_remove_stops_a_running_load_from_storing(cache):
    row = cached_row(cache, origin := Origin())
    load, gate = await running(origin, row())
    assert not await cache.remove("row:1")
    gate.set()
    await load
    assert (await cache.inspect("row:1")).state == "absent"


async def test_incr_may_need_the_counter_to_exist(cache):
    with pytest.raises(KeyError):
        await cache.incr("k", create=False)
    with pytest.raises(TypeError, match="ttl"):
        await cache.incr("k")
    assert await cache.add("k", 1, ttl=60) and await cache.incr("k", 2, create=False) == 3
    assert await life(cache) < 61


async def write_for_ever(cache):
    await cache.set("set", 1, ttl=math.inf, tags=["t"])
    await cache.add("add", 1, ttl="inf")
    await cache.compare_and_set("swap", None, 1, ttl=math.inf)
    await cache.incr("incr", 0, ttl=math.inf)
    await cache.incr("incr", create=False)
    await cache.set("touch", 1, ttl=60, tags=["u"])
    await cache.touch("touch", ttl=math.inf)
    return dict.fromkeys(["set", "add", "swap", "incr", "touch"], 1)


async def test_values_that_never_expire(cache):
    values = await write_for_ever(cache)
    assert await cache.get_many(values) == values


async def test_redis_has_no_expiry_for_them_or_their_tags(make_cache, redis_server, raw, namespace):
    await write_for_ever(make_cache(redis_server.url))
    keys = [*raw.keys(f"{namespace}:[vtf]:*"), f"{namespace}:all"]
    assert [raw.ttl(key) for key in keys] == [-1] * 9


async def test_nor_has_memory():
    with sandbox(cache := Cache()) as controls:
        values = await write_for_ever(cache)
        controls.advance("3650d")
        assert await cache.get_many(values) == values
        await cache.aclose()


@pytest.mark.parametrize("compress", [False, True])
async def test_bytes_are_stored_as_they_are(make_cache, compress):
    cache, value = make_cache(compress=compress), bytes(range(256)) * 100
    await cache.set("k", value, ttl=60)
    assert await cache.get("k") == await cache.get("k", type=bytes) == value
    assert await cache.get("k", type=str) is None
    assert (await cache.inspect("k")).size < (1000 if compress else len(value) + 100)
