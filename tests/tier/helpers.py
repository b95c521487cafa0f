"""Each cache stands for a process, and its background thread for all that it does unasked."""

import asyncio
import threading
from contextlib import asynccontextmanager

from tests.contract.test_invalidation import WAYS
from tests.helpers import cached_row, copied, subscribed

CHANGES = WAYS | {"refresh": lambda cache, row: row.refresh()}


async def holding_a_copy(cache, origin):
    row = cached_row(cache, origin)
    await subscribed(cache)
    assert await copied(cache, row) == 1
    origin.version = 2
    return row


@asynccontextmanager
async def frozen(cache):
    """The cache hears nothing and renews nothing, but its tier can still be asked."""
    stopped, thawed = threading.Event(), threading.Event()
    loop = cache._lifetime.invalidator.background._work._loop
    loop.call_soon_threadsafe(lambda: (stopped.set(), thawed.wait(60)))
    try:
        assert await asyncio.to_thread(stopped.wait, 10)
        yield
    finally:
        thawed.set()
