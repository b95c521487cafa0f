"""The loader gets the caller's own objects, and a change to them never poisons a key."""

import asyncio
import threading
from dataclasses import dataclass
from functools import cached_property

import pytest

from tests.helpers import Origin, joined, outcomes, running, settled


@dataclass
class Query:
    page: int


@pytest.fixture(params=["single", "batch"])
def search(request, cache):
    """Makes a function from a query to its page, which the loader reads around a held query."""

    def make(origin, **options):
        async def one(query: Query) -> list[int]:
            before = query.page
            await origin.query()
            return [before, query.page]

        async def many(query: Query, ids: list[int]) -> dict[int, list[int]]:
            return dict.fromkeys(ids, await one(query))

        async def batched(query):
            return (await batch(query, [1, 2]))[1]

        options = {"ttl": 60, **options}
        batch = cache.cached_many(over="ids", key="{query}:{ids}", **options)(many)
        return batched if request.param == "batch" else cache.cached(key="{query}", **options)(one)

    return make


def unstored(cache):
    return {reason for stats in cache.stats().values() for reason in stats.unstored}


async def test_the_loader_gets_the_objects_themselves(cache):
    @dataclass
    class Api:
        token: str | None = None

        @cached_property
        def pool(self):
            return threading.RLock()

        @cache.cached(60)
        async def get(self, query: Query) -> bool:
            self.token = "abc"
            return query is asked

    api, asked = Api(), Query(1)
    assert api.pool
    assert (await api.get(asked), api.token) == (True, "abc")


@pytest.mark.parametrize("detach", [True, False])
async def test_a_change_during_the_load_is_neither_stored_nor_shared(cache, search, detach):
    find, query = search(origin := Origin(), detach=detach), Query(1)
    first, gate = await running(origin, find(query))
    other = await joined(cache, find(Query(1)))
    query.page = 2
    gate.set()
    assert await outcomes([first, other]) == [[1, 2], [1, 1]]
    assert [await find(Query(1)), await find(Query(2))] == [[1, 1], [2, 2]]
    assert unstored(cache) == {"arguments_changed"}


async def test_a_change_that_is_undone_during_the_load_is_noticed(cache, search):
    find, query = search(origin := Origin()), Query(1)
    origin.hold()
    call = asyncio.ensure_future(find(query))
    await asyncio.sleep(0)
    query.page = 2
    gate = await origin.held()
    query.page = 1
    gate.set()
    await call
    assert await find(Query(1)) == [1, 1]


async def test_an_error_after_a_change_is_not_shared(cache, search):
    find, query = search(origin := Origin()), Query(1)
    origin.error = KeyError("no such page")
    first, gate = await running(origin, find(query))
    other = await joined(cache, find(Query(1)))
    query.page, origin.error = 666, None
    gate.set()
    error, value = await outcomes([first, other])
    assert (type(error), value) == (KeyError, [1, 1])


async def test_a_change_after_a_stale_hit_does_not_reach_the_refresh(cache, search):
    origin, query = Origin(), Query(1)
    await search(origin, ttl=0.001, stale_for=60)(query)
    await asyncio.sleep(0.005)
    find = search(origin, stale_for=60)
    await find(query)
    query.page = 2
    await settled(cache)
    assert await find(Query(1)) == [1, 1]


async def test_a_change_to_a_tag_or_to_no_key_at_all_counts_too(cache):
    origin = Origin()

    @cache.cached(60, key="k", ignore=["query"], tags=["page:{query.page}"])
    async def find(query: Query) -> int:
        return await origin.query()

    for page in (2, object()):
        call, gate = await running(origin, find(query := Query(1)))
        query.page = page
        gate.set()
        assert [await call, await cache.get("k", type=int)] == [1, None]


async def test_the_list_of_ids_stays_the_callers(cache):
    origin = Origin()

    @cache.cached_many(60, over="ids", key="row:{ids}")
    async def rows(ids: list[int]) -> dict[int, int]:
        await origin.query()
        return {id: id for id in ids}

    call, gate = await running(origin, rows(ids := [1, 2]))
    ids.clear()
    gate.set()
    assert [await call, await rows([2]), origin.loads] == [{1: 1, 2: 2}, {2: 2}, 1]
