"""`max_loads`: a cap on loads at all times, which nested calls cannot deadlock."""

import asyncio

import pytest

from asynccache import LoadTimeout, Overloaded
from tests.helpers import (
    Origin,
    elsewhere,
    joined,
    outcomes,
    running,
    settled,
    soon,
    total,
    until,
)


async def queued(cache, call):
    before = cache.status().queued_loads
    task = asyncio.ensure_future(call)
    await until(lambda: cache.status().queued_loads > before)
    return task


async def test_no_more_loads_run_than_the_cap(make_cache):
    cache, active, peak = make_cache(max_loads=3), set(), []

    @cache.cached(60)
    async def row(id: int) -> int:
        active.add(id)
        peak.append(len(active))
        await until(lambda: len(peak) >= 3)
        await asyncio.sleep(0)
        active.remove(id)
        return id

    assert await outcomes(map(row, range(50))) == list(range(50))
    assert max(peak) == 3


async def test_a_full_queue_sheds_loads_but_not_hits_or_joiners(make_cache, cached_row):
    cache, origin = make_cache(max_loads=1, max_queued_loads=1), Origin()
    row = cached_row(cache, origin)
    await row(0)
    first, gate = await running(origin, row(1))
    second = await queued(cache, row(2))
    joiners = [await joined(cache, row(1)), await joined(cache, row(2))]
    with pytest.raises(Overloaded, match="max_queued_loads"):
        await row(3)
    assert await cached_row(cache, origin, fallback=lambda id: -id)(3) == -3
    assert [await row(0), total(cache, "shed")] == [1, 2]
    gate.set()
    assert await outcomes([first, second, *joiners]) == [1] * 4
    assert await row(3) == 1, "the fallback was not stored"


async def test_the_cap_covers_every_loop_of_the_process(make_cache, cached_row):
    cache, origin = make_cache(max_loads=1), Origin()
    row = cached_row(cache, origin)
    first, gate = await running(origin, row(1))
    second = await queued(cache, elsewhere(row(2)))
    assert origin.loads == 1
    gate.set()
    assert await outcomes([first, second]) == [1, 1]


async def test_a_load_whose_callers_have_left_gives_up_its_place(make_cache, cached_row):
    cache, origin = make_cache(max_loads=1), Origin()
    row = cached_row(cache, origin)
    first, gate = await running(origin, row(1))
    (await queued(cache, row(2))).cancel()
    with pytest.raises(LoadTimeout):
        await cached_row(cache, origin, load_timeout=0.02)(3)
    await until(lambda: not cache.status().queued_loads)
    gate.set()
    await first
    await settled(cache)
    assert origin.loads == 1


async def test_a_stale_value_is_served_when_there_is_no_room_to_refresh(make_cache, cached_row):
    cache, origin = make_cache(max_loads=1), Origin()
    row = cached_row(cache, origin, ttl=0.001, stale_for=60, detach=False)
    await row(1)
    await asyncio.sleep(0.005)
    origin.version = 2
    busy, gate = await running(origin, row(2))
    assert await soon(row(1)) == 1
    gate.set()
    await busy


@pytest.mark.parametrize("detach", [True, False])
@pytest.mark.parametrize("cap", [1, 3])
async def test_nested_calls_finish_under_any_cap(make_cache, cap, detach):
    cache = make_cache(max_loads=cap, load_timeout=5)
    querying, peak, loads = set(), [], []

    @cache.cached(60, detach=detach)
    async def fib(n: int) -> int:
        loads.append(n)
        querying.add(n)
        peak.append(len(querying))
        await asyncio.sleep(0)
        querying.remove(n)
        return n if n < 2 else sum(await asyncio.gather(fib(n - 1), fib(n - 2)))

    assert await outcomes(map(fib, [12, 5, 9, 11])) == [144, 5, 34, 89]
    assert sorted(loads) == list(range(13))
    assert max(peak) <= cap


async def test_a_loader_lends_its_place_to_a_load_that_someone_else_queued(make_cache, cached_row):
    cache, origin = make_cache(max_loads=1, load_timeout=5), Origin()
    row = cached_row(cache, origin)

    async def outer():
        await origin.query()
        return await row()

    page, gate = await running(origin, cache.get_or_load("page", outer, ttl=60))
    inner = await queued(cache, row())
    gate.set()
    assert await outcomes([page, inner]) == [1, 1]


async def test_nested_calls_are_not_shed(make_cache, cached_row):
    cache = make_cache(max_loads=1, max_queued_loads=0)
    row = cached_row(cache, Origin())
    page = cache.get_or_load("page", lambda: asyncio.gather(*map(row, range(10))), ttl=60)
    assert await soon(page) == [1] * 10


async def test_a_nested_load_that_outlives_its_caller_keeps_the_place(make_cache, cached_row):
    cache, origin = make_cache(max_loads=1), Origin()
    row = cached_row(cache, origin)
    page, gate = await running(origin, cache.get_or_load("page", row, ttl=60))
    following = await queued(cache, row(2))
    page.cancel()
    await asyncio.wait([page])
    await cache.get("a round trip")
    assert (cache.status().queued_loads, origin.loads) == (1, 1)
    gate.set()
    assert await soon(following) == 1
