"""The contract suite: every test here runs against every kind of store."""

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
