"""Callers that join a load while its last word from Redis is on its way."""

import asyncio

from tests.helpers import Origin, cached_row, outcomes, running, sleeping
from tests.support.proxy import Proxy

A_MISS = b"\r\n$-1\r\n"


async def test_a_load_is_closed_before_its_result_is_confirmed(own_server, make_cache):
    with Proxy(own_server.port) as proxy:
        cache, writer = make_cache(proxy.url, redis_timeout=10), make_cache(own_server.url)
        origin = Origin()
        row = cached_row(cache, origin)
        await row(0)
        old, gate = await running(origin, row())
        # The tags will be confirmed in the first round trip, and the fill will need a second.
        own_server.client().script_flush()
        await writer.set("reloads the script for tags", 0, ttl=60)
        proxy.hold_replies()
        gate.set()
        await proxy.until_held(b"NOSCRIPT")

        origin.version = 2
        await writer.invalidate_tags("rows")
        late = asyncio.ensure_future(row())
        await proxy.until_held(A_MISS)
        proxy.release()
        assert await outcomes([old, late]) == [1, 2]


async def test_a_late_caller_does_not_get_what_a_waiter_read_before_it_began(proxy, make_cache):
    with Proxy(proxy.port) as front:
        holder, cache, origin = make_cache(), make_cache(front.url, redis_timeout=10), Origin()
        # A tag that the waiter does not name costs it a second round trip, to check that tag.
        load, gate = await running(
            origin, holder.get_or_load("k", origin.query, ttl=60, tags=["extra"])
        )
        waiter = asyncio.ensure_future(cache.get_or_load("k", origin.query, ttl=60))
        await sleeping(cache)
        await cache.get("a round trip, after which the connection is idle")
        front.hold()
        gate.set()
        await load
        await front.until_held(b"MGET")
        proxy.hold_replies()
        front.release()
        await proxy.until_held(b"t:{extra}")

        origin.version = 2
        await holder.invalidate("k")
        late = asyncio.ensure_future(cache.get_or_load("k", origin.query, ttl=60))
        await proxy.until_held(A_MISS)
        proxy.release()
        assert await late == 2
        assert await waiter in (1, 2), "it began before the invalidation"
