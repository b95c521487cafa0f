import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from asynccache import Cache
from tests.conftest import audit


@pytest.fixture
def make_cache(url, namespace):
    """As elsewhere, but with no event loop around the test."""
    caches = []

    def make(at=None, **options):
        caches.append(Cache(at or url, **{"namespace": namespace, **options}))
        return caches[-1]

    yield make
    for cache in caches:
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            runner.run(audit(cache))


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(32)
    yield pool
    pool.shutdown(wait=False)
