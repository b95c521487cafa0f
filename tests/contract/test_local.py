"""The local tier, as the process that owns it sees it."""

import asyncio

import pytest

from asynccache import LocalTier
from tests.contract.test_invalidation import WAYS
from tests.helpers import (
    Origin,
    copied,
    delivered,
    running,
    subscribed,
    total,
    without_suspending,
)


@pytest.fixture
async def cache(make_cache):
    """What these tests show does not depend on a lease, which a busy machine could let lapse."""
    cache = make_cache(local=LocalTier(max_staleness=60))
    await subscribed(cache)
    return cache


async def test_a_local_hit_does_not_suspend(cache, cached_row):
    origin = Origin()
    row = cached_row(cache, origin)
    await row()
    assert without_suspending(row()) == 1
    assert without_suspending(cache.get("row:1", type=int)) == 1
    assert without_suspending(cache.get_or_load("row:1", origin.query, ttl=60, type=int)) == 1
    assert (total(cache, "local_hits"), origin.loads) == (3, 1)


async def test_each_caller_gets_a_copy_of_its_own(cache):
    await cache.set("k", [1], ttl=60)
    (await copied(cache, lambda: cache.get("k"))).append(2)
    assert await copied(cache, lambda: cache.get("k")) == [1]


@pytest.mark.parametrize("way", WAYS)
async def test_this_process_sees_its_own_change_at_once(cache, way, cached_row):
    origin = Origin()
    row = cached_row(cache, origin)
    await copied(cache, row)
    origin.version = 2
    await WAYS[way](cache, row)
    assert await row() == 2


async def test_refresh_replaces_the_copy(cache, cached_row):
    origin = Origin()
    row = cached_row(cache, origin)
    await copied(cache, row)
    origin.version = 2
    assert [await row.refresh(), await row()] == [2, 2]


async def test_invalidate_soon_drops_the_copy_before_it_returns(cache, cached_row):
    origin = Origin()
    row = cached_row(cache, origin)
    await copied(cache, row)
    origin.version = 2
    cache.invalidate_soon(tags=["rows"])
    assert await row() == 2
    await delivered(cache)


@pytest.mark.parametrize("way", WAYS)
async def test_a_load_that_overlaps_an_invalidation_leaves_no_copy(cache, way, cached_row):
    origin = Origin()
    row = cached_row(cache, origin)
    old, gate = await running(origin, row())
    origin.version = 2
    await WAYS[way](cache, row)
    gate.set()
    assert [await old, await row()] == [1, 2]


async def test_other_copies_survive_an_invalidation(cache, cached_row):
    row = cached_row(cache, Origin())
    await row()
    await cache.invalidate("row:2")
    await cache.invalidate_tags("other")
    assert without_suspending(row()) == 1


async def test_a_copy_expires_with_its_entry(cache, cached_row):
    origin = Origin()
    row = cached_row(cache, origin, ttl=0.05)
    await row()
    await cache.set("k", 1, ttl=0.05)
    await cache.get("k")
    origin.version = 2
    await asyncio.sleep(0.06)
    assert [await row(), await cache.get("k")] == [2, None]


async def test_a_copys_age_counts_from_when_its_load_began(make_cache, cached_row):
    cache, origin = make_cache(local=LocalTier(max_staleness=0.1)), Origin()
    await subscribed(cache)
    row = cached_row(cache, origin)
    call, gate = await running(origin, row())
    await asyncio.sleep(0.11)
    gate.set()
    assert [await call, await row()] == [1, 1]
    assert (total(cache, "local_hits"), total(cache, "hits")) == (0, 1)


async def test_a_loader_skips_copies_that_may_be_stale(cache, cached_row):
    row = cached_row(cache, Origin())
    await row()

    async def page():
        return [await row(), await cache.get("row:1", type=int)]

    assert await cache.get_or_load("page", page, ttl=60) == [1, 1]
    assert (total(cache, "local_hits"), total(cache, "hits")) == (0, 2)


async def test_a_copy_without_the_callers_tag_is_not_used(cache):
    origin = Origin()
    await cache.get_or_load("k", origin.query, ttl=60)
    origin.version = 2
    assert await cache.get_or_load("k", origin.query, ttl=60, tags=["t"]) == 2


@pytest.mark.parametrize("bound", [{"max_entries": 10}, {"max_bytes": 100_000}], ids=str)
async def test_the_tier_is_bounded(make_cache, bound):
    cache, origin = make_cache(local=LocalTier(**bound, max_staleness=60)), Origin()
    await subscribed(cache)
    origin.version, keys = "x" * 10_000, [f"k{n}" for n in range(40)]
    for key in keys:
        await cache.get_or_load(key, origin.query, ttl=60)
    for key in reversed(keys):
        assert await cache.get(key) == origin.version
    assert 0 < total(cache, "local_hits") <= 10
