"""Waiting for a local tier, which serves no copies until it has joined the other processes."""

import asyncio
from collections.abc import Awaitable, Callable

from asynccache import Cache

_TRIES, _PAUSE = 1000, 0.01


def local_hits(cache: Cache) -> int:
    return sum(stats.local_hits for stats in cache.stats().values())


async def until_local(cache: Cache, read: Callable[[], Awaitable[object]]) -> None:
    """Repeat `read` until the tier answers it."""
    before = local_hits(cache)
    for _ in range(_TRIES):
        await read()
        if local_hits(cache) > before:
            return
        await asyncio.sleep(_PAUSE)
    raise RuntimeError(f"the local tier served none of {_TRIES:,} reads of one key")


async def until_serving(cache: Cache) -> None:
    """Wait until the tier answers reads."""

    async def loader() -> str:
        return "ready"

    await until_local(cache, lambda: cache.get_or_load("warm-up", loader, ttl=60, name="warm-up"))
