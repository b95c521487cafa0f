"""Once an invalidation has returned, no later call gets a value that was loaded before it."""

import asyncio
import math

import pytest

from tests.helpers import (
    Origin,
    delivered,
    elsewhere,
    joined,
    outcomes,
    running,
    settled,
    sleeping,
    soon,
)

WAYS = {
    "call": lambda cache, row: row.invalidate(1),
    "key": lambda cache, row: cache.invalidate("row:1"),
    "tag": lambda cache, row: cache.invalidate_tags("rows"),
    "function": lambda cache, row: row.invalidate_all(),
    "clear": lambda cache, row: cache.clear(),
    "set": lambda cache, row: row.set(2, 1),
}


@pytest.fixture(params=WAYS)
def way(request):
    return WAYS[request.param]


@pytest.fixture(params=[soon, elsewhere], ids=["here", "elsewhere"])
def where(request):
    return request.param


async def test_it_removes_a_stored_entry(cache, way, cached_row):
    origin = Origin()
    row = cached_row(cache, origin, stale_for=math.inf)
    await row()
    origin.version = 2
    assert await way(cache, row) is True
    assert await row() == 2


async def test_it_is_confirmed_when_nothing_was_there(cache, way, cached_row):
    assert await way(cache, cached_row(cache, Origin())) is True


async def test_a_running_load_cannot_store(cache, way, where, cached_row):
    origin = Origin()
    row = cached_row(cache, origin)
    old, gate = await running(origin, row())
    origin.version = 2
    assert await where(way(cache, row))
    gate.set()
    assert [await old, await row()] == [1, 2]


async def test_a_running_refresh_cannot_store(cache, way, where, cached_row):
    origin = Origin()
    await cached_row(cache, origin, ttl=0.001, stale_for=60)()
    await asyncio.sleep(0.005)
    row = cached_row(cache, origin, stale_for=60)
    stale, gate = await running(origin, row())
    assert await stale == 1
    origin.version = 2
    assert await where(way(cache, row))
    gate.set()
    await settled(cache)
    assert await row() == 2


@pytest.mark.parametrize("outcome", ["stored", "unstored", "inline", "error"])
@pytest.mark.parametrize("how", ["key", "tag"])
async def test_a_later_caller_does_not_get_the_result_of_the_load_it_joins(
    cache, how, outcome, cached_row
):
    origin = Origin()
    ttl = (lambda value: 0) if outcome == "unstored" else 60
    row = cached_row(cache, origin, ttl, detach=outcome != "inline")
    error = origin.error = KeyError("not yet") if outcome == "error" else None
    old, gate = await running(origin, row())
    origin.version, origin.error = 2, None
    assert await elsewhere(WAYS[how](cache, row))
    late = await joined(cache, row())
    gate.set()
    assert await outcomes([old, late]) == [error or 1, 2]


async def test_a_later_caller_here_does_not_wait_for_the_old_load(make_cache, way, cached_row):
    cache, origin = make_cache(load_lease=60), Origin()
    row = cached_row(cache, origin)
    old, gate = await running(origin, row())
    origin.version = 2
    await way(cache, row)
    assert await soon(row()) == 2
    gate.set()
    assert [await old, await row()] == [1, 2]


@pytest.mark.parametrize("error", [None, KeyError("gone")], ids=["fill", "release"])
async def test_an_old_holder_cannot_use_its_successors_lease(cache, error, cached_row):
    origin = Origin()
    origin.error = error
    old, old_gate = await running(origin, cached_row(cache, origin)())
    origin.version, origin.error = 2, None
    await elsewhere(cache.invalidate("row:1"))
    row = cached_row(cache, origin, tags=["rows", "so that it joins no load"])
    new, new_gate = await running(origin, row())
    old_gate.set()
    assert await outcomes([old]) == [error or 1]
    assert await cache.get("row:1", type=int) is None
    new_gate.set()
    assert [await new, await row(), origin.loads] == [2, 2, 2]


async def test_invalidating_a_key_wakes_those_who_wait_for_its_load(make_cache, cached_row):
    cache, origin = make_cache(load_lease=60), Origin()
    row = cached_row(cache, origin)
    old, gate = await running(origin, row())
    origin.version = 2

    async def wait_there():
        waiter = asyncio.ensure_future(row())
        await sleeping(cache)
        await cache.invalidate("row:1")
        return await soon(waiter)

    assert await elsewhere(wait_there()) == 2
    gate.set()
    assert await old == 1


async def test_an_invalidated_value_is_not_served_on_error(cache, way, cached_row):
    origin = Origin()
    await cached_row(cache, origin, ttl=0.001, stale_if_error=60)()
    await asyncio.sleep(0.005)
    row = cached_row(cache, origin, stale_if_error=60)
    origin.error = KeyError("down")
    assert await row() == 1
    await way(cache, row)
    assert await outcomes([row()]) == [2 if way is WAYS["set"] else origin.error]


async def test_a_tag_outlives_its_longest_entry(make_cache, cached_row):
    cache, origin = make_cache(load_lease=0.2), Origin()
    long, short = cached_row(cache, origin, ttl=60), cached_row(cache, origin, ttl=0.01)
    await short(2)
    await long.set(1, 1)
    await short(3)
    await asyncio.sleep(0.35)
    origin.version = 2
    assert await long(1) == 1
    await cache.invalidate_tags("rows")
    assert await long(1) == 2


async def test_a_tag_that_is_made_again_does_not_revive_old_entries(cache):
    await cache.set("old", 1, ttl=60, tags=["t"])
    await cache.invalidate_tags("t")
    await cache.set("new", 2, ttl=60, tags=["t"])
    assert await cache.get_many(["old", "new"]) == {"new": 2}


async def test_only_the_named_entries_go(cache):
    for key, tags in {"a": ["x"], "b": ["x", "y"], "c": ["y"], "d": [], "x": []}.items():
        await cache.set(key, 0, ttl=60, tags=tags)
    await cache.invalidate_tags("x")
    await cache.invalidate("d", "y")
    assert await cache.get_many(list("abcdx")) == {"c": 0, "x": 0}


async def test_invalidate_all_spares_other_functions(cache, cached_row):
    origin = Origin()
    rows, others = cached_row(cache, origin), cached_row(cache, origin, key="other:{id}")
    await outcomes([rows(1), rows(2), others(1)])
    origin.version = 2
    await rows.invalidate_all()
    assert await outcomes([rows(1), rows(2), others(1)]) == [2, 2, 1]


async def test_an_entry_without_the_callers_tag_is_a_miss(cache):
    origin = Origin()
    await cache.set("k", 0, ttl=60)
    assert await cache.get_or_load("k", origin.query, ttl=60, tags=["t"]) == 1


async def test_clear_spares_other_namespaces(make_cache, namespace):
    cache, neighbour = make_cache(), make_cache(namespace=f"{namespace}:inner")
    await outcomes(each.set("k", 1, ttl=60) for each in (cache, neighbour))
    await cache.clear()
    assert [await cache.get("k"), await neighbour.get("k")] == [None, 1]


@pytest.mark.parametrize("names", [{"keys": ["row:1"]}, {"tags": ["rows"]}], ids=["key", "tag"])
@pytest.mark.parametrize("method", ["invalidate_soon", "invalidate_sync"])
async def test_synchronous_invalidation_beats_a_running_load(cache, method, names, cached_row):
    origin = Origin()
    row = cached_row(cache, origin)
    old, gate = await running(origin, row())
    origin.version = 2
    getattr(cache, method)(*names.get("keys", ()), tags=names.get("tags", ()))
    late = asyncio.ensure_future(row())
    await asyncio.sleep(0)
    gate.set()
    assert await outcomes([old, late]) == [1, 2]
    await delivered(cache)
    assert await row() == 2
