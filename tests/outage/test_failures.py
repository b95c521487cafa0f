"""Each way in which a real Redis fails: calls answer, wait once at most, and caching resumes."""

import asyncio
import logging
import os
import time
from contextlib import contextmanager

import pytest

from asynccache import Cache, Misconfigured
from tests.helpers import (
    Origin,
    cached_row,
    delivered,
    kinds,
    outcomes,
    record,
    running,
    soon,
    state,
    until,
)
from tests.support.proxy import Proxy
from tests.support.servers import start_redis


@contextmanager
def killed(server, proxy):
    server.kill()
    yield "down"
    server.restart()


@contextmanager
def frozen(server, proxy):
    server.freeze()
    yield "down"
    server.thaw()


@contextmanager
def cut_off(server, proxy):
    proxy.swallow()
    yield "down"
    proxy.heal()


@contextmanager
def deaf(server, proxy):
    proxy.drop_replies()
    yield "down"
    proxy.heal()


@contextmanager
def full(server, proxy):
    server.client().config_set("maxmemory", 1)
    yield "full"
    server.client().config_set("maxmemory", 0)


@contextmanager
def read_only(server, proxy):
    with start_redis() as primary:
        primary.kill()  # So that the replica keeps its own data.
        server.client().replicaof("127.0.0.1", primary.port)
        yield "down"
        server.client().replicaof("NO", "ONE")


@contextmanager
def short_of_replicas(server, proxy):
    if server.client().info("server")["redis_version"].startswith("6."):
        pytest.skip("Redis 6 does not apply min-replicas-to-write to scripts")
    server.client().config_set("min-replicas-to-write", 1)
    yield "down"
    server.client().config_set("min-replicas-to-write", 0)


FAILURES = [killed, frozen, cut_off, deaf, full, read_only, short_of_replicas]


@pytest.fixture
def own_proxy(own_server):
    with Proxy(own_server.port) as proxy:
        yield proxy


async def assert_caches(row, origin, id):
    loads = origin.loads
    assert [await row(id), await row(id)] == [origin.version] * 2
    assert origin.loads == loads + 1


@pytest.mark.parametrize("failure", FAILURES)
async def test_calls_answer_and_caching_resumes(own_server, own_proxy, make_cache, failure, caplog):
    cache, origin = make_cache(own_proxy.url, redis_timeout=0.3), Origin()
    row, events = cached_row(cache, origin), record(cache)
    await assert_caches(row, origin, 0)

    with failure(own_server, own_proxy) as expected:
        assert await outcomes(row(1) for _ in range(100)) == [1] * 100
        assert origin.loads == 2, "calls still share a load"
        assert cache.status().redis == expected
        assert await cache.get("other", "default") == "default"
        assert await row(2) == 1
        assert next(iter(cache.stats().values())).unstored == {"unavailable": 2}
    await state(cache, "up")

    await assert_caches(row, origin, 3)
    await until(lambda: len(kinds(events, "redis_")) == 2)
    assert kinds(events, "redis_") == [f"redis_{expected}", "redis_up"]
    assert [line.levelno for line in caplog.records] == [logging.WARNING] * 2
    assert "Redis is back" in caplog.messages[1]


@pytest.mark.parametrize("failure", [frozen, cut_off])
async def test_nothing_waits_while_the_breaker_is_open(own_server, own_proxy, make_cache, failure):
    cache, origin = make_cache(own_proxy.url, redis_timeout=0.3), Origin()
    row = cached_row(cache, origin)
    await row()
    with failure(own_server, own_proxy):
        await row()
        for call in (row(), cache.get("k"), cache.invalidate("k"), cache.set("k", 1, ttl=60)):
            task = asyncio.ensure_future(call)
            for _ in range(20):  # Turns of the loop, in which no timeout can pass.
                await asyncio.sleep(0)
            assert task.done()
            task.result()
    await delivered(cache)


async def test_a_server_that_was_never_there(own_server, make_cache):
    own_server.kill()
    cache, origin = make_cache(own_server.url), Origin()
    row = cached_row(cache, origin)
    assert [await row(), await row()] == [1, 1]
    assert (origin.loads, cache.status().redis) == (2, "down")
    own_server.restart()
    await state(cache, "up")
    await assert_caches(row, origin, 1)


async def test_a_server_that_is_loading_its_snapshot(make_cache, redis_7):
    slowly = ("--key-load-delay", "10000", "--loading-process-events-interval-bytes", "1024")
    with start_redis(*slowly) as server:
        server.client().mset({f"filler:{n}": os.urandom(1024) for n in range(3000)})
        server.client().save()
        server.restart(wait=False)
        cache, origin = make_cache(server.url, redis_timeout=10), Origin()
        row, events = cached_row(cache, origin), record(cache)
        assert await row() == 1
        assert "loading" in str(events[0].error).lower()
        server.client().config_set("key-load-delay", 0)
        await state(cache, "up")
        await assert_caches(row, origin, 1)


async def test_flushed_scripts_are_no_outage(own_server, make_cache):
    cache, origin = make_cache(own_server.url), Origin()
    row, events = cached_row(cache, origin), record(cache)
    await row(0)
    await row.invalidate(0)
    await row.set(1, 0)
    flush = own_server.client().script_flush

    flush()
    call, gate = await running(origin, row(1))
    flush()
    gate.set()
    assert [await call, await row(1), origin.loads] == [1, 1, 2]
    flush()
    assert await row.set(5, 1)
    assert await row(1) == 5
    flush()
    assert await row.invalidate(1)
    await assert_caches(row, origin, 1)
    assert kinds(events, "redis_") == []


@pytest.mark.parametrize("loop", ["running", "paused", "blocked"])
async def test_an_idle_connection_that_is_closed_is_no_outage(proxy, make_cache, loop):
    """A loop pauses between calls of `run_until_complete`, or in a frozen container."""
    cache, origin = make_cache(proxy.url), Origin()
    row, events = cached_row(cache, origin), record(cache)
    await row()
    proxy.cut()
    if loop == "running":
        await asyncio.sleep(0.05)
    else:
        time.sleep(0.05)
    assert [await (row() if loop == "blocked" else asyncio.ensure_future(row())), origin.loads] == [
        1,
        1,
    ]
    assert kinds(events, "redis_") == []


async def test_redis_dying_during_a_load_costs_its_callers_nothing(own_server, make_cache):
    cache, origin = make_cache(own_server.url), Origin()
    call, gate = await running(origin, cached_row(cache, origin)())
    own_server.kill()
    gate.set()
    assert [await call, origin.loads] == [1, 1]


async def test_a_full_redis_still_reads_and_invalidates(own_server, make_cache):
    cache, origin = make_cache(own_server.url), Origin()
    row = cached_row(cache, origin)
    await outcomes([row(1), row(2), row(3)])
    origin.version = 2
    with full(own_server, None):
        assert [await row(9), cache.status().redis] == [2, "full"]
        assert await row(1) == 1
        assert await row.invalidate(1) is True
        assert [await row(1), await row(2)] == [2, 1]
        assert await row.set(5, 2) is False
        assert await row(2) == 2, "a write that was refused still removes the old value"
        assert await cache.invalidate_tags("rows") is True
        assert await row(3) == 2
        assert not own_server.client().keys("*v:{row:9}")
    await delivered(cache)


async def test_stale_if_error_covers_a_load_that_is_shed(own_server, make_cache):
    cache, origin = make_cache(own_server.url, outage_loads=0), Origin()
    row = cached_row(cache, origin, ttl=0.01, stale_if_error=60)
    await row()
    await asyncio.sleep(0.02)
    with full(own_server, None):
        assert [await row(), origin.loads] == [1, 1]


async def test_a_wrong_password_raises_and_is_not_repeated(caplog):
    with start_redis("--requirepass", "right") as server:
        async with Cache(server.url.replace("//", "//:hunter2@")) as cache:
            origin = Origin()
            with pytest.raises(Misconfigured, match="password") as raised:
                await cached_row(cache, origin)()
            assert (origin.loads, cache.status().redis) == (0, "up")
    assert "hunter2" not in str(raised.value) + caplog.text


@pytest.mark.parametrize("trust_replicas", [False, True])
async def test_a_restart_does_not_bring_back_a_deleted_entry(
    own_server, make_cache, trust_replicas
):
    cache, origin = make_cache(own_server.url, trust_replicas=trust_replicas), Origin()
    row = cached_row(cache, origin)
    await row()
    own_server.client().save()
    origin.version = 2
    assert await row.invalidate()
    own_server.restart()
    assert own_server.client().keys("*v:{row:1}"), "the snapshot holds the old entry"
    await cache.get("reconnect")
    await state(cache, "up")
    await assert_caches(row, origin, 1)


async def test_a_restart_does_not_bring_back_a_revoked_lease(own_server, make_cache):
    cache, origin = make_cache(own_server.url, load_lease=60), Origin()
    writer = make_cache(own_server.url)
    row = cached_row(cache, origin)
    call, gate = await running(origin, row())
    own_server.client().save()
    origin.version = 2
    assert await writer.invalidate("row:1")
    own_server.restart()
    await cache.get("reconnect")
    await state(cache, "up")
    gate.set()
    assert await call == 1
    assert await soon(row()) == 2


async def test_a_cache_closed_in_an_outage_works_afterwards(own_server, make_cache):
    cache, origin = make_cache(own_server.url, outage_loads=0), Origin()
    row = cached_row(cache, origin, fallback=lambda id: -1)
    own_server.kill()
    assert await row() == -1
    await cache.aclose()
    own_server.restart()
    await state(cache, "up")
    await assert_caches(row, origin, 1)


@pytest.mark.parametrize("lost", ["claim", "fill"])
async def test_a_lease_orphaned_by_an_outage_does_not_stall_its_key(proxy, make_cache, lost):
    cache, origin = make_cache(proxy.url, redis_timeout=0.3, load_lease=60), Origin()
    row = cached_row(cache, origin, load_timeout=2)
    if lost == "claim":
        call = cached_row(cache, origin, exists=lambda id: not proxy.drop_replies())()
    else:
        call, gate = await running(origin, row())
        proxy.swallow()
        gate.set()
    assert await call == 1
    proxy.heal()
    await state(cache, "up")
    await assert_caches(row, origin, 1)
