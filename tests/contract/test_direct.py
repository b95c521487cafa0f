"""Reading and writing by key."""

import asyncio

import pytest

from asynccache import Unserializable
from tests.helpers import Origin, elsewhere, running, sleeping, soon


@pytest.mark.parametrize("value", [None, 0, "", [], False, {"a": [1.5]}], ids=repr)
async def test_a_stored_value_is_told_from_the_default(cache, value):
    assert await cache.get("k", "default") == "default"
    assert await cache.set("k", value, ttl=60) is True
    found = await cache.get("k", "default")
    assert (found, type(found)) == (value, type(value))


async def test_many_keys_span_several_batches(cache):
    values = {f"k{n}": n for n in range(1500)}
    assert await cache.set_many(values, ttl=60, tags=["t"]) is True
    assert await cache.get_many([*values, "absent"]) == values
    assert await cache.invalidate(*list(values)[1:]) is True
    assert await cache.get_many(values) == {"k0": 0}


async def test_no_keys_is_no_work(cache):
    await cache.set("k", 1, ttl=60)
    assert await cache.get_many([]) == {}
    assert await cache.set_many({}, ttl=60) is True
    assert await cache.invalidate() is True
    assert await cache.invalidate_tags() is True
    assert await cache.get("k") == 1


async def test_set_many_stores_nothing_if_one_value_cannot_be_encoded(cache):
    with pytest.raises(Unserializable):
        await cache.set_many({"good": 1, "bad": object()}, ttl=60)
    assert await cache.get("good") is None


async def test_set_under_bypass_invalidates(cache):
    await cache.set("k", "old", ttl=60)
    with cache.bypass():
        assert await cache.set("k", "new", ttl=60) is False
    assert await cache.get("k") is None


async def test_set_over_the_size_limit_invalidates(make_cache, caplog):
    cache = make_cache(max_value_size=100)
    await cache.set_many({"big": "old", "small": "old"}, ttl=60)
    assert await cache.set_many({"big": "secret" * 100, "small": "new"}, ttl=60) is False
    assert await cache.get_many(["big", "small"]) == {"small": "new"}
    assert "max_value_size" in caplog.text
    assert "secret" not in caplog.text


async def test_a_result_over_the_size_limit_is_returned_and_not_stored(make_cache):
    cache, origin = make_cache(max_value_size=100), Origin()
    origin.version = "x" * 200
    for _ in range(2):
        assert await cache.get_or_load("k", origin.query, ttl=60) == "x" * 200
    assert origin.loads == 2


async def test_get_does_not_wait_for_a_running_load(cache):
    origin = Origin()
    call, gate = await running(origin, cache.get_or_load("k", origin.query, ttl=60))
    assert await soon(cache.get("k")) is None
    gate.set()
    assert [await call, await cache.get("k")] == [1, 1]


async def test_set_answers_those_who_wait_for_a_load(make_cache, cached_row):
    cache, origin = make_cache(load_lease=60), Origin()
    row = cached_row(cache, origin)
    old, gate = await running(origin, row())

    async def wait_there():
        waiter = asyncio.ensure_future(row())
        await sleeping(cache)
        await row.set(5)
        return await soon(waiter)

    assert await elsewhere(wait_there()) == 5
    gate.set()
    assert [await old, await row(), origin.loads] == [1, 5, 1]


async def test_uncached_neither_reads_nor_stores(cache, cached_row):
    origin = Origin()
    row = cached_row(cache, origin)
    await row()
    origin.version = 2
    assert [await row.uncached(), await row()] == [2, 1]
