"""Dependencies on one Redis: what they cost, and what holds when the journal is lost."""

import asyncio

import pytest

from asynccache import depends_on
from asynccache._redis.clock import Reading
from asynccache._store.protocols import JOURNAL_CAPACITY
from asynccache._support.clock import monotonic
from tests.helpers import Origin, outcomes, running, state, until

TAGS = [f"tag:{number}" for number in range(20)]


def tagged_late(cache, origin):
    @cache.cached(60, key="late")
    async def load():
        version = await origin.query()
        depends_on(*TAGS)
        return version

    return load


async def test_a_warm_hit_is_one_command_and_a_storm_one_load(own_server, make_cache):
    origin, raw = Origin(), own_server.client()
    workers = [tagged_late(make_cache(own_server.url), origin) for _ in range(4)]
    assert await outcomes(load() for load in workers * 100) == [1] * 400
    raw.config_resetstat()
    assert [await load() for load in workers] == [1] * 4
    assert (origin.loads, raw.info("commandstats")["cmdstat_mget"]["calls"]) == (1, 4)


async def test_another_cache_of_the_namespace_counts_and_no_other(make_cache, url, namespace):
    outer, same, other = (
        make_cache(),
        make_cache(url.replace("127.0.0.1", "localhost")),
        make_cache(namespace=f"{namespace}-2"),
    )

    @outer.cached(60)
    async def both():
        return [await same.get("k"), await other.get("k")]

    await both()
    await other.set("k", 1, ttl=60)
    assert await both() == [None, None]
    await same.set("k", 2, ttl=60)
    assert await both() == [2, 1]


async def test_a_batch_with_a_tag_for_each_id_takes_few_scripts(own_server, make_cache):
    cache, raw = make_cache(own_server.url), own_server.client()

    @cache.cached_many(60, over="ids", key="row:{ids}", tags=["row:{ids}"])
    async def rows(ids):
        depends_on("late")
        return dict.fromkeys(ids, 1)

    await rows([-1])
    raw.config_resetstat()
    await rows(range(500))
    assert raw.info("commandstats")["cmdstat_evalsha"]["calls"] < 30
    assert not any(stats.unstored for stats in cache.stats().values())


async def evict(cache, raw, journal):
    raw.delete(journal)


async def overwrite(cache, raw, journal):
    raw.set(journal, "something else")


async def flood(cache, raw, journal):
    await cache.invalidate_tags(*map(str, range(JOURNAL_CAPACITY)))
    assert raw.zcard(journal) == JOURNAL_CAPACITY


@pytest.mark.parametrize("lose", [evict, overwrite, flood])
async def test_an_invalidation_that_the_journal_has_lost_still_wins(
    make_cache, raw, namespace, lose
):
    writer, origin = make_cache(), Origin()
    load = tagged_late(make_cache(), origin)
    task, gate = await running(origin, load())
    origin.version = 2
    await writer.invalidate_tags(TAGS[3])
    await lose(writer, raw, f"{namespace}:c:{{changes}}")
    gate.set()
    assert [await task, await load(), await load(), origin.loads] == [1, 2, 2, 2]


async def test_so_does_one_that_a_restart_has_undone(own_server, make_cache):
    cache, origin = make_cache(own_server.url, load_lease=60), Origin()
    load = tagged_late(cache, origin)
    task, gate = await running(origin, load())
    own_server.client().save()
    origin.version = 2
    async with make_cache(own_server.url) as writer:
        await writer.invalidate_tags(TAGS[3])
    await asyncio.to_thread(own_server.restart)
    await until(lambda: cache.set("up", 1, ttl=60))
    await state(cache, "up")
    gate.set()
    assert [await task, await load()] == [1, 2]


@pytest.mark.parametrize("denied", ["@sortedset", "zadd"])
async def test_an_invalidation_works_for_a_user_who_may_not_keep_the_journal(
    own_server, make_cache, denied
):
    raw, origin = own_server.client(), Origin()
    raw.execute_command(f"ACL SETUSER narrow on nopass ~* &* +@all -{denied}")
    writer = make_cache(own_server.url.replace("//", "//narrow:x@"))
    load = tagged_late(make_cache(own_server.url), origin)
    task, gate = await running(origin, load())
    origin.version = 2
    assert await writer.invalidate_tags(TAGS[3])
    gate.set()
    assert [await task, await load()] == [1, 2]
    assert await writer.get_or_load("plain", origin.query, ttl=60) == await writer.get("plain") == 2


async def test_a_process_does_not_read_what_was_built_on_a_queued_invalidation(proxy, make_cache):
    cache, origin = make_cache(proxy.url, redis_timeout=10), Origin()

    @cache.cached(60)
    async def outer():
        await cache.get("inner")
        return await origin.query()

    await outer()
    origin.version = 2
    with cache._lifetime.invalidator.pending.delivering:
        cache.invalidate_soon("inner")
        assert await outer() == 2


async def test_a_result_built_on_a_get_that_could_not_read_is_not_stored(cache):
    await cache.set("inner", 1, ttl=60, tags=["t"])

    @cache.cached(60, key="outer")
    async def outer():
        with cache._lifetime.invalidator.pending.delivering:
            cache.invalidate_soon(tags=["t"])
            return await cache.get("inner", "a default")

    assert await outer() == "a default"
    assert {"unavailable": 1} in [stats.unstored for stats in cache.stats().values()]


def test_a_clock_s_bounds_narrow_and_a_jump_is_noticed():
    began = monotonic()
    rough = Reading().updated(began - 1, began + 100)
    assert 99.9 + began < rough.earliest(began) <= 100 + began
    assert rough.updated(began, began + 100).steady_since < began
    for jump in (-5, 5):
        assert rough.updated(began, began + 100 + jump).steady_since >= began
