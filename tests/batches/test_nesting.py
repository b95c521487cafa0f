"""Cached calls inside a batch's loader, and batches inside other loaders."""

import asyncio

import pytest

from tests.batches.helpers import (
    cached_rows,
    url,  # noqa: F401
)
from tests.helpers import cached_row, joined, outcomes, running, soon

PARENTS = {1: 3, 4: 2}


async def crossed(origin, function):
    """Two batches, each of which holds what the other's loader is about to need."""
    first, first_gate = await running(origin, function([1, 2]))
    second, second_gate = await running(origin, function([3, 4]))
    first_gate.set()
    second_gate.set()
    return await soon(outcomes([first, second]))


@pytest.mark.parametrize("detach", [True, False])
async def test_nesting_works_with_one_permit(make_cache, origin, detach):
    cache = make_cache(max_loads=1, load_lease=60)
    rows, row = cached_rows(cache, origin, detach=detach), cached_row(cache, origin)

    @cache.cached_many(60, over="ids", key="sum:{ids}", detach=detach)
    async def sums(ids: list[int]) -> dict[int, int]:
        found, single = await asyncio.gather(rows(ids), row(9))
        return {id: found[id] + single for id in ids}

    @cache.cached(60, detach=detach)
    async def page(first: int) -> int:
        return sum((await sums([first, first + 1])).values())

    assert await soon(outcomes([page(1), page(2), sums([3, 4])])) == [4, 4, {3: 2, 4: 2}]


async def test_a_single_function_may_be_written_with_the_batch(cache, origin):
    rows = cached_rows(cache, origin)

    @cache.cached(60, key="row:{id}", tags=["rows"])
    async def row(id: int) -> int | None:
        return (await rows([id])).get(id)

    assert [await soon(row(1)), await rows([1])] == [1, {1: 1}]
    assert origin.loads == 1


async def test_a_batch_may_be_written_with_the_single_function(cache, origin):
    row = cached_row(cache, origin)

    @cache.cached_many(60, over="ids", key="row:{ids}", tags=["rows"])
    async def rows(ids: list[int]) -> dict[int, int]:
        return dict(zip(ids, await asyncio.gather(*map(row, ids)), strict=True))

    assert [await soon(rows([1, 2])), await row(2)] == [{1: 1, 2: 1}, 1]
    assert origin.loads == 2


async def test_a_nested_batch_shares_a_running_load(cache, origin):
    rows = cached_rows(cache, origin)

    @cache.cached_many(60, over="ids", key="outer:{ids}")
    async def outer(ids: list[int]) -> dict[int, int]:
        return await rows(ids)

    inner, gate = await running(origin, rows([1, 2]))
    call = await joined(cache, outer([1, 2]))
    await cache.get("a round trip")
    gate.set()
    assert await outcomes([inner, call]) == [{1: 1, 2: 1}] * 2
    assert origin.loads == 1


async def test_recursive_batches_do_not_wait_for_each_other(cache, origin):
    @cache.cached_many(60, over="ids", key="depth:{ids}")
    async def depths(ids: list[int]) -> dict[int, int]:
        await origin.query()
        above = await depths([PARENTS[id] for id in ids if id in PARENTS])
        return {id: above.get(PARENTS.get(id), 0) + 1 for id in ids}

    assert await crossed(origin, depths) == [{1: 2, 2: 1}, {3: 1, 4: 2}]


async def test_a_cycle_through_two_functions_lasts_one_lease(make_cache, origin):
    cache = make_cache(load_lease=0.3)

    @cache.cached_many(60, over="ids", key="user:{ids}")
    async def users(ids: list[int]) -> dict[int, int]:
        await origin.query()
        return dict.fromkeys(ids, 0) | (await teams([3]) if 1 in ids else {})

    @cache.cached_many(60, over="ids", key="team:{ids}")
    async def teams(ids: list[int]) -> dict[int, int]:
        await origin.query()
        return dict.fromkeys(ids, 0) | (await users([2]) if 4 in ids else {})

    found = await crossed(origin, lambda ids: (users if 1 in ids else teams)(ids))
    assert found == [{1: 0, 2: 0}, {3: 0, 4: 0}]


async def test_a_cycle_through_single_calls_lasts_one_lease(make_cache, origin):
    cache = make_cache(load_lease=0.3)
    row = cached_row(cache, origin)

    @cache.cached_many(60, over="ids", key="row:{ids}", tags=["rows"])
    async def rows(ids: list[int]) -> dict[int, int]:
        await origin.query()
        return {id: await row(PARENTS[id]) if id in PARENTS else 1 for id in ids}

    assert await crossed(origin, rows) == [{1: 1, 2: 1}, {3: 1, 4: 1}]
