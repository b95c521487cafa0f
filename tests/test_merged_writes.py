"""Writes that are made in one turn share their scripts, and nothing else."""

import asyncio

import pytest

from tests.helpers import STORES, outcomes, settled
from tests.support.proxy import Proxy


def scripts_run(admin):
    stats = admin.info("commandstats")
    return sum(stats.get(f"cmdstat_{it}", {"calls": 0})["calls"] for it in ("eval", "evalsha"))


async def test_each_caller_gets_its_own_outcome_from_a_few_scripts(own_server, make_cache):
    cache, admin = make_cache(own_server.url), own_server.client()
    await cache.set_many({str(n): "taken" for n in range(0, 100, 2)}, ttl=60)
    admin.config_resetstat()
    added = await outcomes(cache.add(str(n), n, ttl=60) for n in range(100))
    assert added == [False, True] * 50
    assert await outcomes(cache.set(f"s{n}", n, ttl=60) for n in range(100)) == [True] * 100
    assert await cache.get_many(f"s{n}" for n in range(100)) == {f"s{n}": n for n in range(100)}
    assert await outcomes(cache.invalidate(f"s{n}") for n in range(100)) == [True] * 100
    assert await cache.get_many(f"s{n}" for n in range(100)) == {}
    assert scripts_run(admin) < 30


@pytest.mark.parametrize("store", STORES)
async def test_of_callers_who_remove_one_key_exactly_one_did(make_cache, url_of, store):
    cache = make_cache(url_of(store))
    await cache.set_many({"other": 1, "token": 1}, ttl=60)
    first, *rest = await outcomes(map(cache.remove, ["other", "token", "token", "token"]))
    assert first and sorted(rest) == [False, False, True]


async def test_a_tag_lasts_only_as_long_as_its_own_entries_need(cache, raw, namespace):
    ttls = {"first": 60, "brief": 60, "long": 10**6}
    await outcomes(cache.set(tag, 1, ttl=ttl, tags=[tag]) for tag, ttl in ttls.items())
    assert raw.ttl(f"{namespace}:t:{{brief}}") < 100 < raw.ttl(f"{namespace}:t:{{long}}")


async def test_a_cancelled_set_that_is_sent_again_for_others_is_still_undone(
    own_server, make_cache
):
    with Proxy(own_server.port) as proxy:
        cache = make_cache(proxy.url, redis_timeout=30)
        await cache.set("warm", 1, ttl=60)
        entries = cache._lifetime.engine().store.entries
        put = entries._puts._work

        async def put_on_a_flushed_server(rows):
            if len(rows) > 1:
                proxy.hold()
                own_server.client().script_flush()
            return await put(rows)

        entries._puts._work = put_on_a_flushed_server
        entries._puts._callers += 1  # As if a third write were under way.
        entries._stamps._callers += 1
        kept = asyncio.ensure_future(cache.set("kept", "wanted", ttl=60))
        gone = asyncio.ensure_future(cache.set("gone", "cancelled", ttl=60))
        await proxy.until_held(b"cancelled")
        gone.cancel()
        await asyncio.wait([gone])
        for _ in range(10):  # Enough turns for a delete that does not wait to be sent.
            await asyncio.sleep(0)
        proxy.release()
        assert await kept
        await settled(cache)
        assert await cache.get_many(["kept", "gone"]) == {"kept": "wanted"}
        await cache.aclose()
        cache.configure(own_server.url)
