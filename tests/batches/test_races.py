"""Batches that overlap each other, an invalidation or a cancellation, on every kind of store."""

import asyncio

import anyio
import pytest

from asynccache import CacheUnavailable, LoadTimeout, keep_private
from tests.batches.helpers import (
    cached_rows,
    url,  # noqa: F401
)
from tests.helpers import (
    alike,
    cached_row,
    elsewhere,
    joined,
    outcomes,
    running,
    settled,
    soon,
    until,
)

both_ways = pytest.mark.parametrize("detach", [True, False], ids=["detached", "inline"])


@both_ways
@pytest.mark.parametrize("where", [lambda call: call, elsewhere], ids=["here", "elsewhere"])
async def test_a_batch_loads_its_own_ids_before_it_waits(cache, origin, detach, where):
    rows = cached_rows(cache, origin, detach=detach)
    first, gate = await running(origin, rows([1, 2]))
    origin.version = 2
    second = asyncio.ensure_future(where(rows([2, 3])))
    await until(lambda: cache.get("row:3"))
    gate.set()
    assert await outcomes([first, second]) == [{1: 1, 2: 1}, {2: 1, 3: 2}]
    assert origin.asked == [[1, 2], [3]]


async def test_a_batch_and_a_single_call_wait_for_each_other(cache, origin):
    rows, row = cached_rows(cache, origin), cached_row(cache, origin)
    single, single_gate = await running(origin, row(1))
    batch, gate = await running(origin, rows([1, 2]))
    waiter = await joined(cache, row(2))
    gate.set()
    assert await soon(waiter) == 1
    single_gate.set()
    assert await outcomes([single, batch]) == [1, {1: 1, 2: 1}]
    assert (origin.loads, origin.asked) == (2, [[2]])


@both_ways
@pytest.mark.parametrize("by", ["key", "tag"])
async def test_a_late_joiner_does_not_get_an_invalidated_row(cache, origin, detach, by):
    rows = cached_rows(cache, origin, detach=detach, tags=["row:{ids}"])
    old, gate = await running(origin, rows([1, 2]))
    origin.version = 2
    await elsewhere(rows.invalidate([1]) if by == "key" else cache.invalidate_tags("row:1"))
    late = await joined(cache, rows([1, 2]))
    gate.set()
    assert await outcomes([old, late]) == [{1: 1, 2: 1}, {1: 2, 2: 1}]
    assert await rows([1, 2]) == {1: 2, 2: 1}


async def test_a_refresh_beats_a_running_load(cache, origin):
    rows = cached_rows(cache, origin)
    old, gate = await running(origin, rows([1, 2]))
    origin.version = 2
    assert await soon(rows.refresh([1])) == {1: 2}
    gate.set()
    await old
    assert await rows([1, 2]) == {1: 2, 2: 1}


@both_ways
async def test_cancelling_the_first_caller_fails_no_other(cache, origin, detach):
    rows = cached_rows(cache, origin, detach=detach)
    first, gate = await running(origin, rows([1, 2, 3]))
    second = await joined(cache, rows([2, 3]))
    first.cancel()
    await outcomes([first])
    gate.set()
    assert await soon(second) == {2: 1, 3: 1}
    assert await soon(rows([1])) == {1: 1}
    assert origin.asked == ([[1, 2, 3]] if detach else [[1, 2, 3], [2, 3], [1]])


@pytest.mark.parametrize("by", ["asyncio", "anyio"])
async def test_a_batch_cancelled_at_any_step_leaves_nothing_held(make_cache, origin, by):
    cache = make_cache(load_lease=60, max_loads=1)
    rows = cached_rows(cache, origin, detach=False)

    async def call(scope, ids):
        with scope:
            await rows(ids)

    await rows([0])
    for steps in range(1, 30):
        ids, scope = [2 * steps, 2 * steps + 1], anyio.CancelScope()
        task = asyncio.ensure_future(call(scope, ids))
        for _ in range(steps):
            await asyncio.sleep(0)
        (task if by == "asyncio" else scope).cancel()
        await outcomes([task])
        assert await soon(rows(ids)) == dict.fromkeys(ids, 1)


async def test_a_turn_that_comes_with_the_cancellation_is_passed_on(cache, origin):
    rows = cached_rows(cache, origin, detach=False)
    for steps in range(6):
        first, _ = await running(origin, rows([steps]))
        second = await joined(cache, rows([steps]))
        third = await joined(cache, rows([steps]))
        first.cancel()
        for _ in range(steps):
            await asyncio.sleep(0)
        second.cancel()
        assert await soon(third) == {steps: 1}


async def test_a_waiter_that_times_out_keeps_what_it_loaded_and_leaves(cache, origin):
    holder, gate = await running(origin, cached_row(cache, origin)(1))
    with pytest.raises(LoadTimeout):
        await cached_rows(cache, origin, load_timeout=0.3)([1, 2])
    assert [len(load.waiters) for load in cache._lifetime.engine().table.loads] == [1]
    gate.set()
    await holder
    assert await cached_rows(cache, origin)([1, 2]) == {1: 1, 2: 1}
    assert origin.asked == [[2]]


@both_ways
async def test_an_error_reaches_only_those_who_asked_for_the_same_ids(cache, origin, detach):
    rows = cached_rows(cache, origin, detach=detach)
    origin.error = error = ValueError("the id 666 is out of range")
    first, gate = await running(origin, rows([1, 666]))
    origin.error = None
    same = await joined(cache, rows([666, 1]))
    innocent = await joined(cache, rows([1]))
    gate.set()
    *errors, found = await outcomes([first, same, innocent])
    assert alike(errors, error) and found == {1: 1}
    assert origin.asked == [[1, 666], [1]]


async def test_a_private_result_is_not_shared(cache, origin):
    @cache.cached_many(60, over="ids", key="row:{ids}", ignore=["user"])
    async def rows(user, ids: list[int]) -> dict[int, int]:
        keep_private()
        await origin.query()
        return dict.fromkeys(ids, user)

    first, gate = await running(origin, rows(0, [1, 2]))
    others = [await joined(cache, rows(user, [1, 2])) for user in range(1, 5)]
    gate.set()
    assert await outcomes([first, *others]) == [{1: user, 2: user} for user in range(5)]


async def test_closing_the_cache_does_not_look_like_a_cancellation(cache, origin):
    async def loader(ids: list[int]) -> dict[int, int]:
        await origin.query()
        asyncio.current_task().cancel()  # As `aclose` does, after its grace.
        await asyncio.sleep(0)

    with pytest.raises(CacheUnavailable, match="cancelled"):
        await cache.cached_many(60, over="ids", key="row:{ids}")(loader)([1])
    await settled(cache)
    assert await soon(cached_rows(cache, origin)([1])) == {1: 1}


async def test_a_waiting_batch_holds_no_permit(make_cache, origin):
    cache = make_cache(load_lease=60, max_loads=2)
    rows = cached_rows(cache, origin)
    holder, gate = await running(origin, cached_row(cache, origin)(1))
    waiter = await joined(cache, rows([1]))
    assert await soon(rows([2])) == {2: 1}
    gate.set()
    assert await outcomes([holder, waiter]) == [1, {1: 1}]


async def test_a_batch_counts_once_under_the_cap_and_queues_without_leases(make_cache, origin):
    cache = make_cache(load_lease=60, max_loads=1, max_queued_loads=1)
    rows = cached_rows(cache, origin, fallback=lambda ids: dict.fromkeys(ids, 0))
    first, gate = await running(origin, rows([1, 2]))
    queued = asyncio.ensure_future(rows([3, 4]))
    await until(lambda: cache.status().queued_loads == 1)
    assert [bool((await cache.inspect(f"row:{id}")).loading) for id in (2, 3)] == [True, False]
    assert await rows([5, 6]) == {5: 0, 6: 0}
    joiner = await joined(cache, rows([2]))
    gate.set()
    assert await outcomes([first, queued, joiner]) == [{1: 1, 2: 1}, {3: 1, 4: 1}, {2: 1}]
    assert origin.asked == [[1, 2], [3, 4]]


async def test_a_batch_that_takes_over_needs_a_permit(make_cache, origin):
    cache = make_cache(load_lease=60, max_loads=1)
    rows = cached_rows(cache, origin, detach=False)
    first, _ = await running(origin, rows([1]))
    heir = await joined(cache, rows([1]))
    origin.hold()
    other = asyncio.ensure_future(rows([2]))
    await until(lambda: cache.status().queued_loads == 1)
    first.cancel()
    gate = await origin.held()
    await until(lambda: cache.status().queued_loads == 1)
    assert origin.asked == [[1], [2]]
    gate.set()
    assert await outcomes([heir, other]) == [{1: 1}, {2: 1}]
