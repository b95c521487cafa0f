"""One shard is down, and no replica takes over."""

import asyncio
from asyncio import to_thread

import pytest

from asynccache import CacheUnavailable, LocalTier
from asynccache._redis.cluster import ClusterRouter
from tests.helpers import copied, delivered, state, subscribed, until
from tests.support.topologies import command
from tests.topologies.traffic import Table


@pytest.fixture
def kind():
    return "cluster"


def split(rig, victim):
    """Rows on the victim, and rows on the other shards."""
    ids = range(90)
    lost = [id for id in ids if rig.primary_of(f"row:{id}") is victim]
    return lost, [id for id in ids if id not in lost]


@pytest.mark.parametrize("fault", ["kill", "freeze"])
async def test_the_other_shards_stay_cached_and_loadable(rig, make_cache, fault):
    victim, survivor, _ = rig.primaries()
    lost, kept = split(rig, victim)
    lock_here, lock_there = rig.name_on(survivor), rig.name_on(victim)
    cache, table = make_cache(outage_loads=4), Table()
    await table.warm(row := table.cached(cache, delay=0.002), lost + kept[::2])
    getattr(rig, fault)(victim)

    assert await table.loads_for(row, lost + kept[::2]) == len(lost)
    assert cache.status().redis == "down"
    table.peak = 0
    assert await table.loads_for(row, kept) == len(kept[1::2])
    assert table.peak == 4
    assert await table.loads_for(row, kept) == 0
    assert await table.loads_for(table.cached(make_cache()), kept) == 0, "also for a new process"

    assert await cache.invalidate(f"row:{kept[0]}")
    assert not await cache.invalidate(f"row:{lost[0]}", f"row:{kept[1]}")
    await to_thread(cache.invalidate_sync, f"row:{kept[2]}")
    assert await table.loads_for(row, kept) == 3
    async with cache.lock(lock_here):
        with pytest.raises(CacheUnavailable):
            await cache.lock(lock_there).acquire()

    table.versions[lost[0]] += 1
    await to_thread(rig.mend)
    await state(cache, "up")
    await delivered(cache)
    assert await row(lost[0]) == 1
    await table.warm(row, lost)


async def test_an_entry_needs_the_shard_of_its_tag(rig, cache):
    victim, survivor, _ = rig.primaries()
    _, kept = split(rig, victim)
    table, tag, safe_tag = Table(), rig.name_on(victim, "tag"), rig.name_on(survivor, "tag")
    await table.warm(needy := table.cached(cache, tags=[tag]), kept[:5])
    await table.warm(safe := table.cached(cache, tags=[safe_tag]), kept[5:])
    rig.freeze(victim)
    assert await table.loads_for(needy, kept[:5]) == 5
    assert await table.loads_for(safe, kept[5:]) == 0


async def test_a_queued_clear_does_not_keep_emptying_the_other_shards(rig, make_cache, monkeypatch):
    victim = rig.primaries()[0]
    lost, kept = split(rig, victim)
    clearer, table, rounds = make_cache(), Table(), []
    await table.warm(row := table.cached(make_cache()), lost + kept)
    assert await clearer.get("warm-up") is None
    probe = ClusterRouter.probe

    def counted(self, call):
        rounds.append(self)
        return probe(self, call)

    async def some_rounds():
        rounds.clear()
        await until(lambda: len(rounds) > 2)

    monkeypatch.setattr(ClusterRouter, "probe", counted)
    rig.freeze(victim)
    table.versions.update(lost + kept)
    try:
        assert not await clearer.clear()
        await some_rounds()
        assert set(await asyncio.gather(*map(row, kept))) == {1}
        await some_rounds()
        assert await table.loads_for(row, kept) == 0
    finally:
        rig.thaw(victim)
    await delivered(clearer)
    assert set(await asyncio.gather(*map(row, lost))) == {1}


async def test_a_silent_shard_does_not_hold_up_the_queue_for_the_others(rig, make_cache):
    """With so long a timeout, a courier that waited for its probe would not be done in time."""
    victim, survivor, _ = rig.primaries()
    cache, here = make_cache(redis_timeout=30), rig.name_on(survivor)
    assert await cache.set(here, 1, ttl=60)
    rig.freeze(victim)
    try:
        breaker = cache._lifetime.breakers.shards[f"127.0.0.1:{victim.port}"]
        breaker.failed(CacheUnavailable("As if it had been silent for 30 s"))
        cache.invalidate_soon(here)
        await delivered(cache)
    finally:
        rig.thaw(victim)


async def test_the_subscription_leaves_a_silent_node(rig, cache, make_cache, namespace):
    reader, table = make_cache(local=LocalTier(max_staleness=600), redis_timeout=0.5), Table()
    await subscribed(reader)

    def listened_to():
        channel = f"{namespace}:{{0}}:drop"
        nodes = rig.living(rig.setup.servers)
        return [node for node in nodes if command(node, "PUBSUB", "NUMSUB", channel)[1]]

    (victim,) = listened_to()
    lost, (id, *_) = split(rig, victim)
    rig.freeze(victim)
    await (row := table.cached(reader))(lost[0])
    await until(listened_to)
    assert await copied(reader, lambda: row(id)) == 0
    table.versions[id] += 1
    assert await cache.invalidate(f"row:{id}")

    async def heard():
        return await row(id) == 1

    await until(heard)


async def test_replicas_are_found_when_every_known_primary_is_gone(rig, make_cache):
    primaries = rig.primaries()
    replicas = [rig.replica_of(primary) for primary in primaries]
    cache, table = make_cache(f"redis+cluster://127.0.0.1:{primaries[0].port}"), Table()
    await table.warm(row := table.cached(cache), range(30))
    for primary in primaries:
        rig.kill(primary)
    for replica in replicas:
        await to_thread(rig.promote, replica)
    assert await table.loads_for(row, range(30)) == 30
    await table.warm(row, range(30))


async def test_a_tier_serves_nothing_stale_and_invalidations_go_on(rig, make_cache):
    reader, writer, table = make_cache(local=True), make_cache(), Table()
    victim = rig.primaries()[0]
    _, (id, *_) = split(rig, victim)
    assert await copied(reader, lambda: table.cached(reader)(id)) == 0
    rig.kill(victim)
    table.versions[id] += 1
    assert await writer.invalidate(f"row:{id}")
    assert await table.cached(reader)(id) == 1
