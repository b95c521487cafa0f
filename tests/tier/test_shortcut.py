"""A repeated local hit skips the tier's checks, and still gives what they would."""

import gc
import weakref
from dataclasses import dataclass

import pytest

from asynccache import Cache, LocalTier
from asynccache.testing import sandbox
from tests.contract.test_invalidation import WAYS
from tests.helpers import Origin, cached_row, kinds, record, total


@pytest.fixture
async def warm(make_cache):
    cache, origin = make_cache("memory://", local=True), Origin()
    with sandbox(cache) as box:
        row = cached_row(cache, origin, jitter=0)
        assert [await row(1) for _ in range(5)] == [1] * 5
        assert total(cache, "local_hits") == 4
        origin.version = 2
        yield box, cache, row


@pytest.mark.parametrize("way", WAYS)
async def test_after_a_change(warm, way):
    _, cache, row = warm
    await WAYS[way](cache, row)
    assert await row(1) == 2


async def test_after_its_ttl(warm):
    box, _, row = warm
    box.advance(59)
    assert await row(1) == 1
    box.advance(2)
    assert await row(1) == 2


async def test_without_a_lease(warm):
    box, _, row = warm
    with box.outage():
        assert await row(1) == 2


async def test_when_the_lease_runs_out(warm):
    box, cache, row = warm
    local = cache._lifetime.local
    local.hold(local.clock() + 5)
    local.drop([b"v:{other}"])
    assert [await row(1), await row(1)] == [1, 1]
    box.advance(6)
    before = total(cache, "local_hits")
    await row(1)
    assert total(cache, "local_hits") == before


async def test_on_another_store(warm):
    _, cache, row = warm
    with sandbox(cache):
        assert await row(1) == 2


async def test_in_a_bypass(warm):
    _, cache, row = warm
    with cache.bypass():
        assert await row(1) == 2


async def test_for_an_argument_that_only_equals_the_other(warm):
    *_, row = warm
    assert [await row(True), await row(1.0), await row(id=1)] == [2, 2, 1]


async def test_it_is_reported(warm):
    _, cache, row = warm
    events = record(cache)
    await row(1)
    assert kinds(events) == ["local_hit"]


@dataclass(frozen=True)
class Row:
    id: int


async def test_it_does_not_keep_an_evicted_value_alive():
    async with Cache("memory://", local=LocalTier(max_entries=1)) as cache:

        @cache.cached(60)
        async def row(id: int) -> Row:
            return Row(id)

        value = weakref.ref([await row(1) for _ in range(4)][-1])
        assert value() is not None
        await row(2)
        gc.collect()
        assert value() is None
