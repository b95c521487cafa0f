"""Tiers with `max_staleness`, in front of a real Redis."""

import asyncio

import pytest

from asynccache import LocalTier
from tests.contract.test_invalidation import WAYS
from tests.helpers import (
    Origin,
    cached_row,
    copied,
    delivered,
    running,
    state,
    subscribed,
    total,
    until,
    without_suspending,
)
from tests.support.proxy import Proxy
from tests.tier.helpers import CHANGES, holding_a_copy

LONG = LocalTier(max_staleness=60)


@pytest.fixture
def front(proxy):
    """A second proxy, so that requests and replies can be let go separately."""
    with Proxy(proxy.port) as front:
        yield front


@pytest.fixture
def mute(own_server):
    """The URL of a server that passes on no message, so that none can drop a copy."""
    own_server.client().execute_command("ACL", "SETUSER", "default", "-publish")
    return own_server.url


async def follows(row):
    async def changed():
        return await row() == 2

    await until(changed)


@pytest.mark.parametrize("change", CHANGES)
async def test_a_change_by_a_writer_without_a_tier_reaches_others(make_cache, change):
    writer, origin = make_cache(), Origin()
    row = await holding_a_copy(make_cache(local=LONG), origin)
    assert await CHANGES[change](writer, cached_row(writer, origin))
    await follows(row)


async def test_a_local_hit_makes_no_call_to_redis(own_server, make_cache):
    row = await holding_a_copy(make_cache(own_server.url, local=LONG), Origin())
    admin = own_server.client()
    admin.config_resetstat()
    assert [await row() for _ in range(100)] == [1] * 100
    await asyncio.sleep(0.01)
    assert not [name for name in admin.info("commandstats") if "get" in name or "eval" in name]


async def test_a_reader_that_is_silently_cut_off_follows_within_max_staleness(proxy, make_cache):
    reader = make_cache(proxy.url, local=LocalTier(max_staleness=0.4), redis_timeout=0.2)
    row = await holding_a_copy(reader, Origin())
    proxy.swallow()
    assert await make_cache().invalidate("row:1")
    await asyncio.sleep(0.4)
    assert await row() == 2


async def test_a_subscription_that_dies_silently_is_noticed(proxy, make_cache):
    row = await holding_a_copy(make_cache(proxy.url, local=LONG, redis_timeout=0.3), Origin())
    proxy.swallow()
    assert await make_cache().invalidate("row:1")
    await asyncio.sleep(0.05)  # The message is swallowed, and with it the connection.
    proxy.heal()
    assert without_suspending(row()) == 1
    await follows(row)


async def test_copies_serve_through_an_outage_and_go_when_redis_returns(own_server, make_cache):
    cache, origin = make_cache(own_server.url, local=LONG), Origin()
    row = await holding_a_copy(cache, origin)
    own_server.kill()
    await cache.get("other")
    await state(cache, "down")
    assert [await row(), origin.loads] == [1, 1]
    own_server.restart()
    await follows(row)


@pytest.mark.parametrize("how", ["key", "tag", "clear"])
async def test_a_read_that_overlaps_an_invalidation_does_not_fill_the_tier(
    proxy, front, make_cache, how
):
    origin = Origin()
    await cached_row(make_cache(), origin)()
    reader = make_cache(front.url, local=LONG, redis_timeout=10)
    row = cached_row(reader, origin)
    await subscribed(reader)
    await reader.get("connect")

    proxy.hold_replies()
    read = asyncio.ensure_future(row())
    await proxy.until_held(b"t:{rows}")
    origin.version = 2
    front.hold()  # The delete waits, so only this process's own drop can protect the tier.
    invalidation = asyncio.ensure_future(WAYS[how](reader, row))
    await front.until_held(b"drop")
    proxy.release()
    assert await read == 1
    later = asyncio.ensure_future(row())
    await asyncio.sleep(0)
    front.release()
    assert [await invalidation, await later, await row()] == [True, 2, 2]


@pytest.mark.parametrize("how", ["invalidate", "set"])
async def test_a_read_that_overtakes_this_processs_change_leaves_no_copy(mute, make_cache, how):
    cache, origin = make_cache(mute, local=LONG), Origin()
    row = await holding_a_copy(cache, origin)
    # Either takes more than one round trip, and reaches the row in the last.
    others = [f"other:{n}" for n in range(1000)]
    change = row.set(2) if how == "set" else cache.invalidate(*others, "row:1")
    assert await asyncio.gather(change, row()) == [True, 1]
    assert await row() == 2


async def test_a_load_that_lost_its_lease_leaves_no_copy(mute, make_cache):
    cache, origin = make_cache(mute, local=LONG), Origin()
    row = cached_row(cache, origin)
    await subscribed(cache)
    old, gate = await running(origin, row())
    origin.version = 2
    await make_cache(mute).invalidate("row:1")
    gate.set()
    assert [await old, await row()] == [1, 2]


async def test_a_load_in_an_outage_leaves_no_copy_after_a_flood(own_server, make_cache):
    own_server.kill()
    cache, origin = make_cache(own_server.url, local=LONG), Origin()
    row = cached_row(cache, origin)
    old, gate = await running(origin, row())
    origin.version = 2
    await cache.invalidate("row:1", *(f"other:{n}" for n in range(110_000)))
    gate.set()
    values = [await old, await row()]
    own_server.restart()
    await delivered(cache)
    assert values == [1, 2]


async def test_a_copys_age_counts_from_when_its_read_began(proxy, make_cache):
    await make_cache().set("k", "held back", ttl=60)
    reader = make_cache(proxy.url, local=LocalTier(max_staleness=0.1), redis_timeout=10)
    await subscribed(reader)
    await reader.get("connect")
    proxy.hold_replies()
    read = asyncio.ensure_future(reader.get("k"))
    await proxy.until_held(b"held back")
    await asyncio.sleep(0.11)
    proxy.release()
    assert [await read, await reader.get("k")] == ["held back"] * 2
    assert total(reader, "local_hits") == 0


async def test_another_database_does_not_disturb_the_tier(redis_server, make_cache):
    reader = make_cache(local=LONG)
    await make_cache().set("marker", 1, ttl=60)
    row = await holding_a_copy(reader, Origin())
    await copied(reader, lambda: reader.get("marker"))
    await make_cache(redis_server.url.removesuffix("0") + "1").clear()
    await make_cache().invalidate("marker")

    async def heard():
        return await reader.get("marker") is None

    await until(heard)
    assert without_suspending(row()) == 1


async def test_a_tag_is_not_forgotten_under_a_flood_of_invalidations(make_cache):
    cache, origin = make_cache("memory://", local=LONG), Origin()
    row = await holding_a_copy(cache, origin)
    await cache.invalidate_tags("rows")
    await cache.invalidate(*(f"other:{n}" for n in range(60_000)))
    assert await row() == 2


@pytest.mark.parametrize("bound", [{"max_entries": 0}, {"max_bytes": 0}, {"max_staleness": -1}])
def test_a_bound_that_allows_nothing_is_refused(bound):
    with pytest.raises(ValueError, match=next(iter(bound))):
        LocalTier(**bound)
