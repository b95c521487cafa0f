"""Rate limiters and atomic operations on a Redis that fails or holds foreign data."""

import asyncio
import struct
import time

import pytest

from asynccache import CacheUnavailable, RateLimit
from tests.contract.test_atomics import each_write
from tests.coordination.helpers import spy
from tests.helpers import state, until
from tests.support.proxy import Proxy


@pytest.fixture
def down(make_cache, tmp_path):
    return make_cache(f"unix://{tmp_path}/none")


async def test_in_an_outage_each_process_limits_alone_and_says_so(make_cache, own_server):
    cache = make_cache(own_server.url)
    limiter = cache.rate_limiter("api", rate=2, per=3600)
    own_server.kill()
    results = [await limiter.hit("ann") for _ in range(3)]
    assert [(r.allowed, r.degraded) for r in results] == [(True, True), (True, True), (False, True)]
    own_server.restart()
    await state(cache, "up")
    assert await limiter.hit("ann") == RateLimit(True, 1, 0.0, degraded=False)


async def test_a_limiter_may_refuse_or_raise_instead(down):
    refusing = down.rate_limiter("api", rate=100, per=1, on_outage="refuse")
    assert await refusing.hit("ann") == RateLimit(False, 0, 1.0, degraded=True)
    with pytest.raises(CacheUnavailable):
        await down.rate_limiter("api", rate=100, per=1, on_outage="raise").hit("ann")


async def test_a_client_that_dies_mid_call_leaves_a_bucket_that_expires(
    make_cache, proxy, raw, namespace
):
    limiter = make_cache(proxy.url, redis_timeout=60).rate_limiter("api", rate=10, per=600)
    await limiter.hit("ann", cost=0)
    key = f"{namespace}:r:{{api:ann}}"
    assert not raw.exists(key)
    proxy.hold_replies()
    hit = asyncio.ensure_future(limiter.hit("ann"))
    await until(lambda: raw.exists(key))
    hit.cancel()
    proxy.cut()
    assert 50_000 < raw.pttl(key) <= 60_001  # It goes when it would be full again.


async def test_a_bucket_follows_the_servers_clock(cache, monkeypatch):
    limiter = cache.rate_limiter("api", rate=1, per=600)
    assert await limiter.hit("ann")
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 86_400)
    assert not await limiter.hit("ann")


async def test_a_bucket_refills_after_the_clock_was_set_back(cache, raw, namespace):
    an_hour_ahead = (raw.time()[0] + 3600) * 1e6
    raw.set(f"{namespace}:r:{{api:ann}}", b"1" + struct.pack(">dd", 0, an_hour_ahead))
    limiter = cache.rate_limiter("api", rate=20, per=1)
    assert not await limiter.hit("ann")
    await until(lambda: limiter.hit("ann"), timeout=3)


@pytest.mark.parametrize("command", ["SET", "LPUSH"])
async def test_foreign_data_is_replaced(cache, raw, namespace, command):
    for key in ("r:{api:ann}", "v:{k}"):
        raw.execute_command(command, f"{namespace}:{key}", "17")
    assert await cache.rate_limiter("api", rate=2, per=600).hit("ann") == RateLimit(True, 1, 0.0)
    assert await cache.incr("k", ttl=60) == 1


@each_write
async def test_an_atomic_operation_raises_in_an_outage_without_waiting(down, write):
    with pytest.raises(CacheUnavailable):
        await write(down)
    down.invalidate_soon("k")
    invalidator = down._lifetime.invalidator
    flushes = spy(invalidator, "flush")
    with pytest.raises(CacheUnavailable):
        await write(down)
    assert not flushes
    invalidator.pending.names.clear()


async def test_an_increment_whose_reply_is_lost_is_not_repeated(make_cache, cache, proxy):
    unlucky = make_cache(proxy.url)
    await unlucky.incr("k", ttl=60)
    entries = unlucky._lifetime.engine().store.entries
    increment = entries.increment

    def unanswered(*args):
        proxy.hold_replies()
        return increment(*args)

    async def landed():
        return await cache.get("k") == 2

    entries.increment = unanswered
    call = asyncio.ensure_future(unlucky.incr("k", ttl=60))
    await until(landed)
    entries.increment = increment
    proxy.cut()
    proxy.heal()
    with pytest.raises(CacheUnavailable):
        await call
    await state(unlucky, "up")
    assert await unlucky.get("k") == 2


async def test_an_increment_that_arrives_after_its_timeout_does_nothing(make_cache, own_server):
    with Proxy(own_server.port) as proxy:
        cache, client = make_cache(proxy.url, redis_timeout=0.3), own_server.client()
        await cache.incr("k", ttl=60)
        entries = cache._lifetime.engine().store.entries
        increment = entries.increment

        def held_up(*args):
            proxy.hold()
            return increment(*args)

        def scripts_sent_whole():
            return client.info("commandstats")["cmdstat_eval"]["calls"]

        entries.increment, before = held_up, scripts_sent_whole()
        with pytest.raises(CacheUnavailable):
            await cache.incr("k", ttl=60)
        await asyncio.sleep(0.05)  # A timeout may be noticed one tick before its deadline.
        proxy.release()
        await state(cache, "up")
        assert scripts_sent_whole() >= before + 2  # The increment, and the probe.
        assert await cache.get("k") == 1
