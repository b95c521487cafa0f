"""An invalidation that Redis has not confirmed is kept, obeyed here, and replayed."""

import asyncio
import errno
import threading

import pytest

from asynccache import CacheUnavailable
from tests.helpers import Origin, cached_row, delivered, joined, running, settled, state, until
from tests.support.proxy import Proxy

SOON = {
    "key": lambda cache: cache.invalidate_soon("row:1"),
    "tag": lambda cache: cache.invalidate_soon(tags=["rows"]),
}


@pytest.mark.parametrize(
    "invalidate",
    [
        lambda cache: cache.invalidate("row:1"),
        lambda cache: cache.invalidate_tags("rows"),
        lambda cache: cache.clear(),
        lambda cache: cache.set("row:1", 99, ttl=60, type=int, tags=["rows"]),
    ],
    ids=["key", "tag", "clear", "set"],
)
async def test_it_is_replayed_when_redis_returns(proxy, make_cache, invalidate):
    writer, origin = make_cache(proxy.url, redis_timeout=0.2), Origin()
    row = cached_row(make_cache(), origin)
    await row()
    origin.version = 2
    proxy.swallow()
    assert await invalidate(writer) is False
    assert writer.status().queued_invalidations == 1
    assert await row() == 1
    proxy.heal()
    await delivered(writer)
    assert await row() == 2


@pytest.mark.parametrize("how", SOON)
@pytest.mark.parametrize("local", [False, True])
async def test_a_queued_name_is_not_read_here_though_redis_is_up(proxy, make_cache, how, local):
    cache, origin = make_cache(proxy.url, redis_timeout=10, local=local), Origin()
    row = cached_row(cache, origin)
    await row()
    origin.version = 2
    proxy.hold()
    SOON[how](cache)
    async with asyncio.timeout(5):  # A read of Redis would be held, together with the delete.
        assert await row() == 2
    assert cache.status().queued_invalidations == 1
    proxy.release()
    await delivered(cache)
    assert await row() == 2


async def test_a_queued_tag_hides_an_entry_from_a_reader_that_does_not_name_it(
    own_server, make_cache
):
    cache = make_cache(own_server.url, redis_timeout=10)
    await cache.set("k", 1, ttl=60, tags=["t"])
    admin = own_server.client()
    admin.client_pause(10_000, all=False)  # Scripts wait, and reads pass.
    cache.invalidate_soon(tags=["t"])
    assert await cache.get("k") is None
    admin.client_unpause()


async def test_a_caller_does_not_get_a_load_from_before_a_queued_invalidation(
    own_server, make_cache
):
    cache, origin = make_cache(own_server.url), Origin()
    row = cached_row(cache, origin)
    own_server.kill()
    old, gate = await running(origin, row())
    origin.version = 2
    assert await row.invalidate() is False
    new = asyncio.ensure_future(row())
    await asyncio.sleep(0)
    gate.set()
    assert [await old, await new] == [1, 2]
    own_server.restart()
    await delivered(cache)


async def test_a_name_that_is_queued_again_during_delivery_is_deleted_again(proxy, make_cache):
    cache, other = make_cache(proxy.url, redis_timeout=10), make_cache()
    await asyncio.to_thread(cache.invalidate_sync, "connect")
    await other.set("k", 1, ttl=60)
    proxy.hold_replies()
    cache.invalidate_soon("k")
    await proxy.until_held(b"*2\r\n$8\r\n")
    await other.set("k", 2, ttl=60)
    cache.invalidate_soon("k")
    proxy.release()
    await delivered(cache)
    assert await other.get("k") is None


async def test_a_set_that_arrives_after_its_deadline_is_refused(own_server, make_cache):
    with Proxy(own_server.port) as back, Proxy(back.port) as front:
        slow, other = make_cache(front.url, redis_timeout=0.5), make_cache(own_server.url)
        assert await slow.set("k", "first", ttl=60)

        # Let the tags be read, and hold back the write that follows.
        front.hold_replies()
        write = asyncio.ensure_future(slow.set("k", "late", ttl=60))
        await front.until_held(b"$13\r\n")
        back.hold()
        front.release()
        await back.until_held(b"late")
        front.swallow()  # The delete that follows the timeout must not tidy up.
        assert await write is False
        await asyncio.sleep(0.1)

        assert await other.set("k", "newer", ttl=60)
        admin = own_server.client()
        admin.config_resetstat()
        back.release()
        await until(lambda: "cmdstat_evalsha" in admin.info("commandstats"))
        assert await other.get("k") == "newer"
        front.heal()
        await delivered(slow)


async def test_a_set_in_doubt_is_deleted_again_after_its_deadline(proxy, make_cache):
    cache, other = make_cache(proxy.url, redis_timeout=1.5), make_cache()
    await cache.set("k", "old", ttl=60)
    entries = cache._lifetime.engine().store.entries
    put = entries.put
    entries.put = lambda rows: proxy.hold() or put(rows)
    write = asyncio.ensure_future(cache.set("k", "new", ttl=60))
    await proxy.until_held(b"new")
    proxy.cut()
    proxy.heal()
    assert await write is False

    async def deleted():
        return await other.get("k") is None

    await until(deleted)
    await other.set("k", "stands for the write, which lands late", ttl=60)
    await delivered(cache)
    assert await deleted()


async def test_a_set_whose_reply_is_lost_is_replayed_as_a_delete(proxy, make_cache):
    cache, other = make_cache(proxy.url, redis_timeout=0.2), make_cache()
    assert await cache.set("k", "old", ttl=60)
    proxy.drop_replies()
    assert await cache.set("k", "new", ttl=60) is False
    proxy.heal()
    await delivered(cache)
    assert await other.get("k") is None


async def test_invalidate_sync_raises_and_keeps_the_invalidation(proxy, make_cache):
    cache, other = make_cache(proxy.url, redis_timeout=0.2), make_cache()
    await other.set("k", 1, ttl=60)
    proxy.swallow()
    for _ in ("finding out", "knowing"):
        with pytest.raises(CacheUnavailable, match="not confirmed"):
            cache.invalidate_sync("k")
    proxy.heal()
    await delivered(cache)
    assert await other.get("k") is None


async def test_aclose_raises_while_an_invalidation_is_undelivered(own_server, make_cache):
    cache = make_cache(own_server.url)
    own_server.kill()
    assert await cache.invalidate("k") is False
    with pytest.raises(CacheUnavailable, match="1 invalidation"):
        await cache.aclose()
    own_server.restart()
    await delivered(cache)


async def test_an_overflowing_queue_becomes_a_clear_that_spares_durable_values(
    proxy, make_cache, caplog
):
    cache, other = make_cache(proxy.url, redis_timeout=0.2), make_cache()
    await other.set_many({"k:0": 1, "unrelated": 1}, ttl=60)
    await other.set_many({"durable": 1, "one more": 1, "k:7": 1}, ttl=60, durable=True)
    proxy.swallow()
    await cache.get("k")
    await state(cache, "down")
    assert await cache.invalidate(*(f"k:{n}" for n in range(100_001))) is False
    assert cache.status().queued_invalidations == 1
    assert "every entry" in caplog.text
    cache.invalidate_soon("one more")
    proxy.heal()
    await delivered(cache)
    assert await other.get_many(["k:0", "k:7", "unrelated", "durable", "one more"]) == {
        "durable": 1
    }


async def test_a_refresh_in_an_outage_removes_the_old_value_afterwards(proxy, make_cache):
    cache, origin = make_cache(proxy.url, redis_timeout=0.2), Origin()
    row = cached_row(cache, origin)
    await row()
    origin.version = 2
    proxy.swallow()
    assert await row.refresh() == 2
    proxy.heal()
    await delivered(cache)
    await state(cache, "up")
    assert await row() == 2


async def test_a_huge_invalidation_on_a_healthy_redis_removes_only_its_keys(cache):
    await cache.set_many({"k:0": 1, "k:100000": 1, "unrelated": 1}, ttl=60)
    await asyncio.to_thread(cache.invalidate_sync, *(f"k:{n}" for n in range(100_001)))
    assert await cache.get_many(["k:0", "k:100000", "unrelated"]) == {"unrelated": 1}


@pytest.mark.parametrize("durable", [True, False])
async def test_a_set_that_fails_leaves_a_durable_value(proxy, make_cache, durable):
    cache = make_cache(proxy.url, redis_timeout=0.2)
    await cache.incr("k", 5, ttl=60)
    proxy.swallow()
    assert await cache.set("k", 0, ttl=60, durable=durable) is False
    proxy.heal()
    await delivered(cache)
    await state(cache, "up")
    assert await cache.get("k") == 5


@pytest.mark.parametrize("how", SOON)
async def test_a_late_caller_does_not_share_a_load_whose_invalidation_is_queued(
    cache, monkeypatch, how
):
    row = cached_row(cache, origin := Origin())
    old, gate = await running(origin, row())
    origin.version = 2
    with monkeypatch.context() as patch:
        patch.setattr(cache._lifetime.invalidator.background, "wake", lambda: None)
        SOON[how](cache)
        new = await joined(cache, row())
        gate.set()
        results = [await old, await new]
    await asyncio.to_thread(cache.invalidate_sync, "wakes the thread")
    assert results == [1, 2]


async def test_the_last_attempt_is_not_one_that_began_on_a_dead_connection(proxy, make_cache):
    cache, other = make_cache(proxy.url, redis_timeout=0.5), make_cache()
    await other.set("k", 1, ttl=60)
    store = cache._lifetime.backend.open
    probing = threading.Event()

    def watched(**options):
        opened = store(**options)
        opened.probe = lambda probe=opened.probe: probing.set() or probe()
        return opened

    cache._lifetime.backend.open = watched
    proxy.hold()
    assert await cache.invalidate("k") is False
    await asyncio.to_thread(probing.wait, 10)
    proxy.swallow()
    closing = asyncio.ensure_future(cache.aclose())
    await until(lambda: cache._lifetime.invalidator.pending.ticket > 1)
    proxy.cut()
    proxy.heal()
    await closing
    assert await other.get("k") is None


async def test_the_background_thread_outlives_a_failure(cache, monkeypatch, caplog):
    await cache.set("k", 1, ttl=60)
    backend = cache._lifetime.backend

    def out_of_descriptors():
        monkeypatch.undo()
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(backend, "open", out_of_descriptors)
    await asyncio.to_thread(cache.invalidate_sync, "k")
    assert await cache.get("k") is None
    assert "retries" in caplog.text
    caplog.clear()


async def test_a_cancelled_set_is_not_repeated_after_the_scripts_were_flushed(
    own_server, make_cache
):
    with Proxy(own_server.port) as proxy:
        cache = make_cache(proxy.url, redis_timeout=10)
        await cache.set("k", "first", ttl=60)
        own_server.client().script_flush()
        entries = cache._lifetime.engine().store.entries
        entries.put = lambda rows, put=entries.put: proxy.hold() or put(rows)
        call = asyncio.ensure_future(cache.set("k", "cancelled", ttl=60))
        await proxy.until_held(b"cancelled")
        call.cancel()
        await proxy.until_held(b"Deletes tags")
        proxy.release()
        await settled(cache)
        assert await cache.get("k") is None
        await cache.aclose()
