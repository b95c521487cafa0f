"""A duration may be text wherever one is taken."""

import math
from datetime import timedelta

import pytest

from asynccache import Cache, LocalTier, LockTimeout, Redlock
from asynccache._support.durations import as_seconds
from asynccache.asgi import Rule
from asynccache.testing import sandbox
from tests.helpers import Origin, cached_row


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("300", 300), ("0", 0), ("0.5", 0.5), (".5", 0.5), ("1e-3", 0.001), (" 300\r\n", 300),
        ("250ms", 0.25), ("90s", 90), ("5m", 300), ("1.5h", 5400), ("2d", 172_800),
        ("1w", 604_800), ("1h30m", 5400), ("1H 30M", 5400), ("1m500ms", 60.5),
        ("1 day 2 hours", 93_600), ("5 min", 300), ("-1h30m", -5400), ("inf", math.inf),
    ],
)  # fmt: skip
def test_forms(text, seconds):
    assert as_seconds("ttl", text) == seconds


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" ", "it is empty"),
        ("1h30", "30 is not followed by a unit"),
        ("1,5h", "1 is not followed by a unit"),
        ("1:30", "1 is not followed by a unit"),
        ("1mo", "the units are"),
        ("1y", "the units are"),
        ("1m30m", "each unit once"),
        ("30m1h", "from the largest"),
        ("1h-5m", "only numbers"),
        ("h", "only numbers"),
        ("nan", "only numbers"),
        ("user:{id}", "only numbers"),
        ("-5m", "must be positive"),
        ("0s", "must be positive"),
        ("9" * 400 + "d", "at most 100 years"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_text_is_explained(text, cause):
    with pytest.raises(ValueError, match=f"^ttl (?=must be).*{cause}"):
        Cache().cached(text)


async def test_entries(make_cache):
    cache = make_cache(load_lease="5s", load_timeout="1m", redis_timeout="2000ms")
    others = {"stale_for": "1m", "stale_if_error": "inf", "none_ttl": "0", "load_timeout": "9s"}
    assert await cached_row(cache, Origin(), "1h", jitter=0, **others)(1) == 1
    assert await cached_row(cache, Origin(), lambda value: f"{value}h", jitter=0)(2) == 1
    assert await cache.get_or_load("loaded", Origin().query, ttl="60m", jitter=0) == 1
    assert await cache.set("set", 1, ttl="3600")
    assert await cache.add("added", 1, ttl="1h")
    assert await cache.incr("counted", ttl="1h") == 1
    assert await cache.compare_and_set("swapped", None, 1, ttl="1h")
    for key in ("row:1", "row:2", "loaded", "set", "added", "counted", "swapped"):
        assert 3500 < (await cache.inspect(key)).fresh_for < 3601, key


async def test_locks_and_limiters(cache):
    async with cache.lock("a", lease="10m", max_hold="1h"):
        assert 500 < (await cache.held_locks())[0].remaining < 601
    limiter = cache.rate_limiter("api", rate=1, per="1h")
    assert (await limiter.hit("someone")).allowed
    assert 3500 < (await limiter.hit("someone")).retry_after < 3601


async def test_a_wait_for_a_lock(make_cache, redis_server):
    holder, rival = make_cache(redis_server.url), make_cache(redis_server.url)
    async with holder.lock("a"):
        with pytest.raises(LockTimeout):
            async with rival.lock("a", wait="10ms"):
                pass


async def test_the_sandbox_the_local_tier_and_a_second_invalidation():
    cache, origin = Cache(local=LocalTier(max_staleness="1m")), Origin()
    row = cached_row(cache, origin, "1h", jitter=0)
    with sandbox(cache) as controls:
        async with cache.invalidating("row:1", again_after="5m"):
            pass
        loads = []
        for step in ("0", "4m", "2m", "59m", "2m"):
            controls.advance(step)
            await controls.settle()
            await row()
            loads.append(origin.loads)
        assert loads == [1, 1, 2, 2, 3]
        await cache.aclose()


def test_rules_and_redlock():
    rule = Rule("5m", stale_for=timedelta(seconds=30))
    assert (rule.ttl, rule.stale_for, Rule(1, stale_for="1h").stale_for) == (300, 30, 3600)
    with pytest.raises(ValueError, match="a year"):
        Rule("53w")
    redlock = Redlock([f"redis://127.0.0.1:{port}" for port in (1, 2, 3)], redis_timeout="50ms")
    with pytest.raises(ValueError, match="lease must be positive"):
        redlock.lock("a", lease="0ms")
