"""Cached calls inside a loader."""

import asyncio
import inspect
import sys

import pytest

from asynccache import keep_private
from tests.helpers import (
    Origin,
    elsewhere,
    outcomes,
    running,
    soon,
    total,
    until,
)


def page_of(cache, row, **options):
    @cache.cached(60, key="page", tags=["rows"], **options)
    async def page() -> list[int | None]:
        return [await row()]

    return page


async def test_a_shared_tag_invalidates_both_levels(cache, cached_row):
    origin = Origin()
    page = page_of(cache, cached_row(cache, origin))
    assert await page() == [1]
    origin.version = 2
    await cache.invalidate_tags("rows")
    assert await page() == [2]


async def test_a_shared_tag_beats_loads_running_at_both_levels(cache, cached_row):
    origin = Origin()
    page = page_of(cache, cached_row(cache, origin))
    old, gate = await running(origin, page())
    origin.version = 2
    await elsewhere(cache.invalidate_tags("rows"))
    gate.set()
    assert [await old, await page()] == [[1], [2]]


async def test_a_new_outer_load_does_not_take_an_old_inner_one(cache, cached_row):
    origin = Origin()
    row = cached_row(cache, origin)
    page = page_of(cache, row)
    old, gate = await running(origin, row())
    origin.version = 2
    await elsewhere(cache.invalidate_tags("rows"))
    new = asyncio.ensure_future(page())
    await until(lambda: total(cache, "coalesced"))
    gate.set()
    assert [await old, await new, await page()] == [1, [2], [2]]


@pytest.mark.parametrize("detach", [True, False])
async def test_a_call_for_the_key_being_loaded_does_not_wait_for_itself(cache, detach):
    origin = Origin()

    async def outer():
        return await cache.get_or_load("k", origin.query, ttl=60, detach=detach) + 10

    assert await soon(cache.get_or_load("k", outer, ttl=60, detach=detach)) == 11
    assert await cache.get("k") == 11


async def test_a_task_that_outlives_the_loader_is_an_ordinary_caller(cache):
    origin, go, tasks = Origin(), asyncio.Event(), []

    async def later():
        await go.wait()
        return await cache.get_or_load("k", origin.query, ttl=60)

    async def loader():
        tasks.append(asyncio.ensure_future(later()))
        return "stored"

    await cache.get_or_load("k", loader, ttl=60)
    go.set()
    assert await tasks[0] == "stored"


async def test_a_nested_fallback_keeps_the_outer_result_from_being_stored(cache, cached_row):
    origin = Origin()
    origin.hold()
    page = page_of(cache, cached_row(cache, origin, load_timeout=0.2, fallback=lambda id: -1))
    assert await page() == [-1]
    assert await cache.get("page", type=list[int | None]) is None


async def test_a_fallback_taints_a_loader_that_only_shares_the_degraded_result(cache, cached_row):
    origin = Origin()
    page = page_of(cache, cached_row(cache, origin, load_timeout=0.3, fallback=lambda id: -1))

    @cache.cached(60, key="site")
    async def site() -> list[list[int | None]]:
        return [await page()]

    first, _ = await running(origin, page())
    assert await outcomes([first, site()]) == [[-1], [[-1]]]
    assert await cache.get("site", type=list[list[int | None]]) is None


async def test_a_private_inner_result_makes_the_outer_one_private(cache):
    async def inner():
        keep_private()
        return "mine"

    async def outer():
        return await cache.get_or_load("inner", inner, ttl=60)

    assert await cache.get_or_load("outer", outer, ttl=60) == "mine"
    assert await cache.get_many(["inner", "outer"]) == {}


async def test_bypass_reads_stores_and_shares_nothing_at_any_depth(cache, cached_row):
    origin = Origin()
    row = cached_row(cache, origin)
    page = page_of(cache, row)
    await page()
    origin.version = 2
    with cache.bypass():
        assert await outcomes([page(), page(), row.refresh()]) == [[2], [2], 2]
        assert await cache.get("row:1", type=int) is None
    assert [await page(), await row(), origin.loads] == [[1], 1, 4]


async def test_bypass_concerns_one_cache_and_one_context(make_cache, cached_row):
    cache, other, origin = make_cache(), make_cache(), Origin()
    row, other_row = cached_row(cache, origin), cached_row(other, origin)
    await row()
    await other_row()
    origin.version = 2
    earlier = asyncio.ensure_future(row())
    with cache.bypass():
        assert [await earlier, await other_row(), await row()] == [1, 1, 2]


@pytest.mark.parametrize("frames", range(8))
async def test_a_recursion_that_is_too_deep_leaves_nothing_behind(cache, frames):
    @cache.cached(60, detach=False)
    async def depth(n: int) -> int:
        return await depth(n - 1) + 1 if n else 0

    async def from_deeper(frames):
        return await (from_deeper(frames - 1) if frames else depth(10_000))

    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 150)
    try:
        with pytest.raises(RecursionError):
            await from_deeper(frames)
    finally:
        sys.setrecursionlimit(limit)
    assert await soon(depth(3)) == 3
    assert cache.status().running_loads == 0
