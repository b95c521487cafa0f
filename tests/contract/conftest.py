"""The contract suite: every test here runs against every kind of store."""

import asyncio

import pytest

from tests import helpers


@pytest.fixture(params=["memory", "redis", "sentinel", "cluster"])
def url(request):
    if request.param == "memory":
        return "memory://"
    return request.getfixturevalue(
        "redis_server" if request.param == "redis" else request.param
    ).url


@pytest.fixture(params=[helpers.cached_row, helpers.BatchedRow], ids=["single", "batch"])
def cached_row(request):
    """Single and batch calls keep the same promises."""
    return request.param


@pytest.fixture
def expired(cached_row):
    async def make(cache, origin, **options):
        """The cached row, whose entry holds version 1 and has just expired. The origin has 2."""
        await cached_row(cache, origin, ttl=0.001, **options)()
        await asyncio.sleep(0.005)
        origin.version, origin.loads = 2, 0
        return cached_row(cache, origin, **options)

    return make
