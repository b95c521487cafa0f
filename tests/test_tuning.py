"""The short cuts that make calls fast change nothing that a caller can see."""

import asyncio
import functools
import math
import time

import pytest

from asynccache import LoadTimeout
from asynccache._core import courier
from asynccache._support.singleflight import Flight
from asynccache._support.tasks import Tasks
from asynccache._support.timers import GRAIN, Alarms
from tests.helpers import Origin, cached_row, copied, outcomes, soon, state, subscribed, until


def pipeline_of(cache):
    return cache._lifetime.engine().store.router._shard.pipeline


# Alarms


async def test_alarms_ring_once_and_never_early():
    loop = asyncio.get_running_loop()
    alarms, rung, now = Alarms(loop), [], loop.time()
    times = [now + step * GRAIN / 3 for step in range(-3, 12)]
    for when in times:
        alarms.set(when, lambda when=when: rung.append((when, loop.time())))
    await until(lambda: not alarms._bells)
    assert sorted(when for when, _ in rung) == times
    assert all(at > when - 0.002 for when, at in rung)  # uvloop counts whole milliseconds.


async def test_cancelling_an_alarm_spares_those_that_share_its_bell():
    loop = asyncio.get_running_loop()
    alarms, rung, when = Alarms(loop), [], loop.time()
    cancelled, overtaken, kept = (lambda name=name: rung.append(name) for name in "abc")
    bell = alarms.set(when, lambda: bell.cancel(overtaken))
    assert all(alarms.set(when, callback) is bell for callback in (cancelled, overtaken, kept))
    bell.cancel(cancelled)
    await until(lambda: not alarms._bells)
    assert rung == ["c"]


async def test_a_bell_that_has_rung_leaves_its_successor_alone():
    loop = asyncio.get_running_loop()
    alarms, when = Alarms(loop), loop.time()
    first, second = asyncio.Event(), asyncio.Event()
    bell = alarms.set(when, first.set)
    await soon(first.wait())
    alarms.set(when, second.set)
    bell.cancel(first.set)
    await soon(second.wait())
    assert not alarms._bells


async def test_callers_of_a_flight_keep_their_own_deadlines():
    tasks = Tasks(asyncio.get_running_loop())
    flight, now = Flight(tasks, "late"), tasks.loop.time()
    seats = [flight.join(0, now + wait) for wait in (60, 0, GRAIN / 2, math.inf, 60)]
    assert await soon(asyncio.gather(seats[1], seats[2])) == ["late", "late"]
    flight.end("answer")
    assert [seat.result() for seat in seats] == ["answer", "late", "late", "answer", "answer"]
    assert not tasks.alarms._bells


async def test_a_finished_load_leaves_no_alarm(cache):
    row = cached_row(cache, Origin())
    assert await outcomes(row(id % 10) for id in range(100)) == [1] * 100
    assert not cache._lifetime.engine().tasks.alarms._bells


async def test_a_waiter_whose_time_is_up_does_not_take_over_the_load(make_cache, monkeypatch):
    # The waiters' shared alarm rings after the loader's. This widens the gap between the two.
    monkeypatch.setattr("asynccache._support.singleflight.GRAIN", 0.5)
    cache, origin = make_cache("memory://"), Origin()
    row = cached_row(cache, origin, detach=False, load_timeout=0.3)
    origin.hold(20)
    calls = [asyncio.ensure_future(row()) for _ in range(20)]
    await origin.held()
    time.sleep(0.31)
    errors = await outcomes(calls)
    assert {type(error) for error in errors} == {LoadTimeout}
    assert origin.loads == 1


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
    process = cache._lifetime.process
    mark = process.copies.mark

    def overtaken():
        del process.copies.mark
        cache.invalidate_soon("k")
        return mark()

    with monkeypatch.context() as patch:
        patch.setattr(process.courier, "wake", lambda: None)  # It is slow to deliver.
        process.copies.mark = overtaken
        await cache.get("k")
        assert await cache.get("k") is None


# The courier


async def test_a_second_outage_soon_after_a_first_is_probed_at_once(
    own_server, make_cache, monkeypatch
):
    monkeypatch.setattr(courier, "_LINGER", 600)
    cache = make_cache(own_server.url)
    for _ in range(2):
        await cache.get("k")
        own_server.kill()
        await until(lambda: is_down_after_a_read(cache))
        own_server.restart()
        await state(cache, "up")
        await until(lambda: cache._lifetime.process.courier._state._waiters)


async def is_down_after_a_read(cache):
    await cache.get("k")
    return cache.status().redis == "down"


async def test_loads_in_an_outage_do_not_crowd_out_the_orphaned_leases(tmp_path, make_cache):
    cache = make_cache(f"unix://{tmp_path}/none")
    await until(lambda: is_down_after_a_read(cache))
    row = cached_row(cache, Origin())
    assert await outcomes(map(row, range(20))) == [1] * 20
    assert not cache._lifetime.process.courier._chores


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
    cache._lifetime.process.on_new_primary(promoted)
    await until(lambda: not cache.status().queued_invalidations)
    assert await other.get("recent") == (None if replayed else 1)
    assert await other.get("untouched") == 1
