"""The short cuts that make calls fast change nothing that a caller can see."""

import asyncio
import functools
import time

import pytest

from asynccache import LoadTimeout
from asynccache._core import background
from asynccache._keys.names import entry_name, entry_names
from asynccache._support.timers import GRAIN, Timers
from tests.helpers import (
    Origin,
    cached_row,
    copied,
    joined,
    outcomes,
    running,
    soon,
    state,
    subscribed,
    until,
)


def pipeline_of(cache):
    return cache._lifetime.engine().store.router._shard.pipeline


# Timers


async def test_timers_fire_once_and_never_early():
    loop = asyncio.get_running_loop()
    timers, fired, now = Timers(loop), [], loop.time()
    times = [now + step * GRAIN / 3 for step in range(-3, 12)]
    for when in times:
        timers.set(when, lambda when=when: fired.append((when, loop.time())))
    await until(lambda: not timers.slots)
    assert sorted(when for when, _ in fired) == times
    assert all(at > when - 0.002 for when, at in fired)  # uvloop counts whole milliseconds.


async def test_cancelling_a_timer_spares_those_that_share_its_slot():
    loop = asyncio.get_running_loop()
    timers, fired, when = Timers(loop), [], loop.time()
    cancelled, overtaken, kept = (lambda name=name: fired.append(name) for name in "abc")
    slot = timers.set(when, lambda: timers.cancel(slot, overtaken))
    assert all(timers.set(when, callback) == slot for callback in (cancelled, overtaken, kept))
    timers.cancel(slot, cancelled)
    await until(lambda: not timers.slots)
    assert fired == ["c"]


@pytest.mark.parametrize("company", [[], [list]], ids=["alone", "in company"])
async def test_a_timer_that_is_set_while_its_slot_fires_is_not_lost(company):
    loop = asyncio.get_running_loop()
    timers, when, second = Timers(loop), loop.time(), asyncio.Event()
    for callback in (lambda: timers.set(when, second.set), *company):
        timers.set(when, callback)
    await soon(second.wait())
    assert not timers.slots


async def test_a_waiter_whose_time_is_up_does_not_take_over_the_load(make_cache):
    cache, origin = make_cache("memory://"), Origin()
    origin.hold(2)
    runner, _ = await running(origin, cache.get_or_load("k", origin.query, ttl=60))
    waiter = await joined(cache, cache.get_or_load("k", origin.query, ttl=60, load_timeout=0.3))
    cache._lifetime.engine().table.tick = lambda: None  # The turn comes before the next tick.
    time.sleep(0.31)
    runner.cancel()
    _, error = await outcomes([runner, waiter])
    assert (type(error), origin.loads) == (LoadTimeout, 1)


# A crowd that is woken in slices


async def test_a_crowd_has_one_load_though_some_of_it_leave(cache):
    origin = Origin()
    row = cached_row(cache, origin)
    calls = [asyncio.ensure_future(row()) for _ in range(3000)]
    while not any(stats.misses for stats in cache.stats().values()):
        await asyncio.sleep(0)
    assert sum(stats.misses for stats in cache.stats().values()) < len(calls)
    for call in calls[1::2]:
        call.cancel()
    assert (await outcomes(calls))[::2] == [1] * 1500
    assert origin.loads == 1


async def test_the_end_of_a_crowd_is_woken_though_the_connection_has_gone(cache):
    await cache.set("hit", 1, ttl=60)
    await cache.get("hit")
    miss = asyncio.ensure_future(cache.get("miss"))
    hits = [asyncio.ensure_future(cache.get("hit")) for _ in range(1000)]
    await miss
    pipeline_of(cache).move()
    assert await outcomes(hits) == [1] * 1000


async def test_a_crowd_is_woken_in_few_turns(cache):
    """On a busy loop every turn is long, and the last of the crowd waits for them all."""
    await cache.set("hit", 1, ttl=60)
    miss = asyncio.ensure_future(cache.get("miss"))
    hits = [asyncio.ensure_future(cache.get("hit")) for _ in range(10_000)]
    await miss
    turns = 0
    while not hits[-1].done():
        turns += 1
        await asyncio.sleep(0)
    assert await outcomes(hits) == [1] * 10_000
    assert turns < 30


# Batches


async def test_reads_in_full_batches_each_get_their_own_tags(cache):
    origin = Origin()
    row = cached_row(cache, origin, tags=["rows", "third:{id}"])
    ids = range(700)
    assert await outcomes(map(row, ids)) == [1] * 700
    origin.version = 2
    assert await cache.invalidate_tags(*(f"third:{id}" for id in ids[::3]))
    assert await outcomes(map(row, ids)) == [1 if id % 3 else 2 for id in ids]
    assert origin.loads == 700 + len(ids[::3])


async def test_a_forgotten_script_beside_a_refused_one(own_server, make_cache):
    cache, errors = make_cache(own_server.url), []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
    await cache.set("k", 1, ttl=60)  # The script for tags is now sent by its digest.
    with own_server.client() as client:
        client.script_flush()
        client.config_set("maxmemory", 1)
    assert await cached_row(cache, Origin())() == 1
    value = await cache.get("k")
    assert (errors, value, cache.status().redis) == ([], 1, "full")


async def test_a_slow_look_at_the_clock_does_not_age_entries(proxy, make_cache):
    cache = make_cache(proxy.url, redis_timeout=10)
    await cache.set("k", 1, ttl=60)
    began = time.monotonic()
    before = (await cache.inspect("k")).fresh_for
    pipeline_of(cache).server.require_sample(max_age=0)
    proxy.hold()
    read = asyncio.ensure_future(cache.get("k"))
    await proxy.until_held(b"TIME")
    await asyncio.sleep(0.3)
    proxy.release()
    await read
    after = (await cache.inspect("k")).fresh_for
    assert before - after < time.monotonic() - began + 0.1


# The local tier


async def test_a_shared_copy_is_only_for_its_own_type(make_cache):
    cache = make_cache(local=True)
    await subscribed(cache)
    await cache.set("k", "7", ttl=60, type=str)
    call = functools.partial(cache.get_or_load, "k", Origin().query, ttl=60, type=str)
    assert await copied(cache, call) == await copied(cache, call) == "7"
    assert await cache.get("k", type=int) is None


async def test_a_read_that_another_thread_overtakes_leaves_no_copy(make_cache, monkeypatch):
    cache = make_cache(local=True)
    await make_cache().set("k", "old", ttl=60)
    await subscribed(cache)
    lifetime = cache._lifetime
    version = lifetime.local.version

    def overtaken():
        del lifetime.local.version
        cache.invalidate_soon("k")
        return version()

    with monkeypatch.context() as patch:
        patch.setattr(
            lifetime.invalidator.background, "wake", lambda: None
        )  # It is slow to deliver.
        lifetime.local.version = overtaken
        await cache.get("k")
        assert await cache.get("k") is None


# The background thread


async def test_a_second_outage_soon_after_a_first_is_probed_at_once(
    own_server, make_cache, monkeypatch
):
    monkeypatch.setattr(background, "_LINGER", 600)
    cache = make_cache(own_server.url)
    for _ in range(2):
        await cache.get("k")
        own_server.kill()
        await until(lambda: is_down_after_a_read(cache))
        own_server.restart()
        await state(cache, "up")
        await until(lambda: cache._lifetime.invalidator.background._work._waiters)


async def is_down_after_a_read(cache):
    await cache.get("k")
    return cache.status().redis == "down"


async def test_loads_in_an_outage_do_not_crowd_out_the_orphaned_leases(tmp_path, make_cache):
    cache = make_cache(f"unix://{tmp_path}/none")
    await until(lambda: is_down_after_a_read(cache))
    row = cached_row(cache, Origin())
    assert await outcomes(map(row, range(20))) == [1] * 20
    assert not cache._lifetime.invalidator.background.chores


@pytest.mark.parametrize(
    ("promoted", "trusted", "replayed"),
    [(True, False, True), (True, True, False), (False, False, False)],
)
async def test_recent_invalidations_are_repeated_after_a_promotion(
    make_cache, promoted, trusted, replayed
):
    cache, other = make_cache(trust_replicas=trusted), make_cache()
    assert await cache.invalidate("recent")
    await other.set_many({"recent": 1, "untouched": 1}, ttl=60)
    cache._lifetime.breakers.watcher.on_new_primary(promoted)
    await until(lambda: not cache.status().queued_invalidations)
    assert await other.get("recent") == (None if replayed else 1)
    assert await other.get("untouched") == 1


# Many keys at once


@pytest.mark.parametrize("odd", ["", "é", "a}b", "a\\b", "a\nb", "x" * 201, "\ud800"], ids=ascii)
def test_names_that_are_made_together_equal_those_made_singly(odd):
    keys = ["a", "b:{c", "x" * 200, *([odd] if odd else [])]
    assert entry_names(keys) == list(map(entry_name, keys))


@pytest.mark.parametrize("key", ["r:{ids}", "r-{ids}", "{ids}:{shop}:{ids}", "{ids.real}/{shop}"])
@pytest.mark.parametrize("ids", [[1, -2, 10**40], [1, True, "-2"]], ids=["ints", "mixed"])
async def test_a_batch_has_the_keys_that_its_ids_have_singly(make_cache, key, ids):
    cache = make_cache("memory://")
    ids = [id for id in ids if "real" not in key or not isinstance(id, str)]

    @cache.cached_many(60, over="ids", key=key, ignore=[] if "shop" in key else ["shop"])
    async def rows(shop, ids):
        return dict.fromkeys(ids, 1)

    found = await rows("a-b", ids)
    assert len(await cache.get_many(rows.key("a-b", id) for id in found)) == len(found) > 0
