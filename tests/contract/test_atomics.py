"""`incr`, `add` and `compare_and_set`."""

import asyncio
import math
import random
from dataclasses import dataclass
from decimal import Decimal

import pytest

from tests.helpers import Origin, copied, elsewhere, running, soon, subscribed, until

LARGEST = 2**53 - 1

WRITES = {
    "incr": lambda cache: cache.incr("k", 5, ttl=60),
    "add": lambda cache: cache.add("k", 5, ttl=60),
    "compare_and_set": lambda cache: cache.compare_and_set("k", None, 5, ttl=60),
}
each_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


@dataclass
class Price:
    amount: Decimal


class Opaque:
    def __init__(self, number):
        self.number = number


async def test_concurrent_increments_each_get_a_total_of_their_own(cache):
    async def totals():
        return await asyncio.gather(*(cache.incr("k", ttl=60) for _ in range(50)))

    here, there = await asyncio.gather(totals(), elsewhere(totals()))
    assert sorted(here + there) == list(range(1, 101))


async def test_get_agrees_with_a_counter_of_any_sign_and_length(cache):
    chance, total = random.Random(1), 0
    targets = [chance.randint(-(10**digits), 10**digits) for digits in range(15)]
    for target in [*chance.sample(targets, 15), 0, LARGEST, 0, -LARGEST]:
        assert await cache.incr("k", target - total, ttl=60) == (total := target)
        assert await cache.get("k") == await cache.get("k", type=int) == total


async def test_incr_continues_a_value_that_was_set_and_keeps_its_tags(cache):
    await cache.set("k", 41, ttl=60, type=int, tags=["t"])
    assert await cache.incr("k", ttl=60) == 42
    await cache.invalidate_tags("t")
    assert await cache.incr("k", ttl=60) == 1


async def test_a_counters_ttl_runs_from_its_creation(cache):
    await cache.incr("k", ttl=0.3)

    async def restarted():
        return await cache.incr("k", ttl=60) == 1

    await until(restarted)


@pytest.mark.parametrize("value", ["7", 1.0, True, None, [1]])
async def test_incr_leaves_anything_but_an_int_alone(cache, value):
    await cache.set("k", value, ttl=60)
    with pytest.raises(TypeError, match="holds an int"):
        await soon(cache.incr("k", ttl=60))
    assert repr(await cache.get("k", "absent")) == repr(value)


async def test_a_counter_never_goes_inexact(cache):
    await cache.incr("k", LARGEST - 3, ttl=60)
    calls = [cache.incr("k", 2, ttl=60) for _ in range(2)]
    first, second = await soon(asyncio.gather(*calls, return_exceptions=True))
    assert (first, type(second)) == (LARGEST - 1, OverflowError)
    assert await cache.get("k") == LARGEST - 1


async def test_one_add_wins(cache):
    won = await asyncio.gather(*(cache.add("k", number, ttl=60) for number in range(50)))
    assert won.count(True) == 1 and await cache.get("k") == won.index(True)


async def test_a_stored_none_is_a_value_to_add(cache):
    assert await cache.add("k", None, ttl=60)
    assert not await cache.add("k", 1, ttl=60)


@each_write
@pytest.mark.parametrize("how", ["clear", "tag", "stale"])
async def test_what_get_does_not_return_counts_as_absent(cache, write, how):
    async def load():
        return 1

    ttl = 0.05 if how == "stale" else 60
    await cache.get_or_load("k", load, ttl=ttl, stale_for=60, tags=["t"])
    if how != "stale":
        await (cache.clear() if how == "clear" else cache.invalidate_tags("t"))

    async def absent():
        return await cache.get("k") is None

    await until(absent)
    assert await soon(write(cache))
    assert await cache.get("k") == 5


async def test_compare_and_set_loses_no_update(cache):
    async def append(number):
        while True:
            old = await cache.get("k")
            await asyncio.sleep(0)
            if await cache.compare_and_set("k", old, [*(old or []), number], ttl=60):
                return

    await soon(asyncio.gather(*map(append, range(20))))
    assert sorted(await cache.get("k")) == list(range(20))


@pytest.mark.parametrize(
    ("stored", "expected", "matches"),
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, True),
        (None, None, True),
        (1, 1.0, True),
        (1, 2, False),
        (1, True, False),
        (1, "1", False),
        (0, None, False),
    ],
)
async def test_what_compare_and_set_takes_for_equal(cache, stored, expected, matches):
    await cache.set("k", stored, ttl=60)
    assert await cache.compare_and_set("k", expected, "new", ttl=60) is matches
    assert await cache.get("k") == ("new" if matches else stored)


@pytest.mark.parametrize(
    ("value", "written", "read"),
    [
        (Price(Decimal("1.50")), {"type": Price}, {"type": Price}),
        (math.nan, {"type": float}, {"type": float}),
        (Opaque(1), {"codec": "pickle"}, {"codec": "pickle"}),
        (Price(Decimal(1)), {"type": Price}, {"type": list[int] | None}),
    ],
    ids=["typed", "nan", "no equality", "another shape"],
)
async def test_what_get_returned_always_matches(cache, value, written, read):
    """Otherwise a loop of `get` and `compare_and_set` would never end."""
    await cache.set("k", value, ttl=60, **written)
    seen = await cache.get("k", **read)
    assert await cache.compare_and_set("k", seen, seen, ttl=60, **read)


async def test_compare_and_set_keeps_the_tags(cache):
    await cache.set("k", 1, ttl=60, tags=["t"])
    assert await cache.compare_and_set("k", 1, 2, ttl=60)
    await cache.invalidate_tags("t")
    assert await cache.get("k") is None


async def test_compare_and_set_does_not_carry_a_value_over_an_invalidation(cache, monkeypatch):
    await cache.set("k", 1, ttl=60, tags=["t"])
    entries = cache._lifetime.engine().store.entries
    stamp = entries.stamp

    async def invalidate_first(*args):
        await cache.invalidate_tags("t")
        return await stamp(*args)

    monkeypatch.setattr(entries, "stamp", invalidate_first)
    assert not await cache.compare_and_set("k", 1, 2, ttl=60)
    assert await cache.get("k") is None


@each_write
async def test_a_running_load_does_not_overwrite_it(cache, write):
    origin = Origin()
    load, gate = await running(origin, cache.get_or_load("k", origin.query, ttl=60))
    await write(cache)
    gate.set()
    await load
    assert await cache.get("k") == 5


@each_write
async def test_a_later_call_does_not_join_the_load_that_it_revoked(make_cache, write):
    cache, origin = make_cache(load_lease=60), Origin()
    load, gate = await running(origin, cache.get_or_load("k", origin.query, ttl=60))
    await write(cache)
    await elsewhere(cache.invalidate("k"))
    origin.version = 2
    assert await soon(cache.get_or_load("k", origin.query, ttl=60)) == 2
    gate.set()
    await load


async def test_incr_does_not_continue_an_entry_that_it_has_not_checked(cache, monkeypatch):
    await cache.set("k", 1, ttl=60, tags=["a"])
    entries = cache._lifetime.engine().store.entries

    async def replace_first(*args):
        monkeypatch.undo()
        await cache.set("k", 41, ttl=60, tags=["b"])
        await cache.invalidate_tags("b")
        return await entries.increment(*args)

    monkeypatch.setattr(entries, "increment", replace_first)
    assert await cache.incr("k", ttl=60) == 1


async def test_a_running_reload_does_not_overwrite_an_increment(cache):
    origin = Origin()

    @cache.cached(60, key="k")
    async def count() -> int:
        return await origin.query()

    await count()
    reload, gate = await running(origin, count.refresh())
    assert await cache.incr("k", 5, ttl=60) == 6
    gate.set()
    await reload
    assert await count() == 6


@pytest.mark.parametrize("counter", [True, False])
async def test_it_reaches_local_tiers(make_cache, url, counter):
    cache = make_cache(local=True)
    other = cache if url == "memory://" else make_cache(local=True)
    await cache.set("k", 1, ttl=60)
    for each in (cache, other):
        await subscribed(each)
        assert await copied(each, lambda each=each: each.get("k")) == 1
    await (cache.incr("k", ttl=60) if counter else cache.compare_and_set("k", 1, 2, ttl=60))
    assert await cache.get("k") == await other.get("k") == 2


@pytest.mark.parametrize("queued", [{"keys": ["k"]}, {"tags": ["t"]}], ids=["key", "tag"])
async def test_a_queued_invalidation_goes_first(cache, queued):
    await cache.set("k", 41, ttl=60, tags=["t"])
    background = cache._lifetime.invalidator.background
    wake, background.wake = background.wake, lambda: None
    cache.invalidate_soon(*queued.get("keys", ()), tags=queued.get("tags", ()))
    background.wake = wake
    assert await cache.incr("k", ttl=60) == 1
    assert await cache.get("k") == 1


@each_write
async def test_bypass_does_not_apply(cache, write):
    with cache.bypass():
        await write(cache)
    assert await cache.get("k") == 5


async def test_bad_input_changes_nothing(make_cache):
    cache = make_cache(max_value_size=100)
    await cache.set("k", 1, ttl=60)
    with pytest.raises(ValueError, match="max_value_size"):
        await cache.compare_and_set("k", 1, "x" * 200, ttl=60)
    with pytest.raises(TypeError, match="by must be an int"):
        await cache.incr("k", 0.5, ttl=60)
    with pytest.raises(ValueError, match="ttl must be positive"):
        await cache.incr("k", ttl=0)
    assert await cache.get("k") == 1
