"""Promise 3: a hit equals a miss."""

import asyncio
import dataclasses
import pickle
import time
from datetime import datetime, timedelta
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, create_model

from asynccache import Unserializable
from tests.helpers import Origin, joined, until
from tests.pure.samples import Color, spelled
from tests.pure.values import Cat, Dog

FIELDS = {
    "price": (Decimal, Decimal("9.90")),
    "at": (datetime, datetime(2025, 6, 1, 12, tzinfo=ZoneInfo("Europe/Berlin"))),
    "id": (UUID, UUID(int=7)),
    "color": (Color, Color.RED),
    "image": (bytes, b"\x89PNG\xff\x00"),
    "size": (tuple[int, float], (1, float("inf"))),
    "labels": (set[str], {"a", "b"}),
}
Record = dataclasses.make_dataclass("Record", [(name, kind) for name, (kind, _) in FIELDS.items()])
Model = create_model("Model", **{name: (kind, ...) for name, (kind, _) in FIELDS.items()})


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("codec", [None, "pickle"])
async def test_types_are_the_same_on_a_miss_and_a_hit(make_cache, monkeypatch, local, codec):
    monkeypatch.setattr(Record, "__module__", __name__)  # Where pickle looks for it.
    cache, origin = make_cache(local=local), Origin()
    values = {name: value for name, (_, value) in FIELDS.items()}
    expected = Record(**values), Model(**values)

    @cache.cached(ttl=60, codec=codec)
    async def f() -> tuple[Record, Model]:
        await origin.query()
        return expected

    assert [spelled(await f()) for _ in range(3)] == [spelled(expected)] * 3
    assert origin.loads == 1


@pytest.mark.parametrize("codec", [None, "pickle"])
@pytest.mark.parametrize("value", [None, 0, 0.0, "", [], {}, False], ids=repr)
async def test_empty_results_are_cached(cache, value, codec):
    origin = Origin()

    @cache.cached(ttl=60, key="f", codec=codec)
    async def f():
        await origin.query()
        return value

    assert spelled([await f(), await f()]) == spelled([value, value])
    assert spelled(await cache.get("f", "absent", codec=codec)) == spelled(value)
    assert origin.loads == 1


@pytest.mark.parametrize(
    ("value", "options"),
    [
        (1, {"ttl": 0.5}),
        (1, {"ttl": timedelta(milliseconds=500)}),
        (1, {"ttl": lambda result: result / 2}),
        (None, {"ttl": 3600, "none_ttl": 0.5}),
        (None, {"ttl": 0.5, "none_ttl": 3600}),
    ],
)
async def test_an_entry_can_live_for_half_a_second(cache, value, options):
    loads = []

    @cache.cached(jitter=0, **options)
    async def f():
        loads.append(time.monotonic())
        return value

    async def reloaded():
        assert await f() == value
        return len(loads) > 1

    await until(reloaded)
    assert loads[1] - loads[0] > 0.4  # A busy machine can only lengthen it.


@pytest.mark.parametrize(("value", "options"), [(1, {"ttl": lambda _: 0}), (None, {"ttl": 60})])
async def test_a_life_of_zero_stores_nothing(cache, value, options):
    @cache.cached(key="f", none_ttl=0, **options)
    async def f():
        return value

    assert await f() == value
    assert await cache.get("f", "absent") == "absent"


@pytest.mark.parametrize(
    ("ttl", "kept"),
    [
        (lambda result: 0 if result is None else 300, None),
        (lambda result: "5s" if result is None else 300, 5),
        (lambda result: 3600, 60),
        (lambda result: result["expires_in"], 60),
        (lambda result: result and result.expires_in, 60),
    ],
)
async def test_a_ttl_function_decides_for_none_up_to_none_ttl(cache, ttl, kept):
    @cache.cached(ttl=ttl, key="f", jitter=0)
    async def f():
        return None

    assert await f() is None
    assert (await cache.inspect("f")).fresh_for == (kept and pytest.approx(kept, abs=3))


class Cart(BaseModel):
    items: list[int]


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("detach", [False, True])
@pytest.mark.parametrize("typed", [False, True])
async def test_each_caller_s_result_is_its_own(make_cache, local, detach, typed):
    cache, origin, kept = make_cache(local=local), Origin(), [1]

    @cache.cached(ttl=60, detach=detach)
    async def f() -> Cart | dict:
        await origin.query()
        return Cart.model_construct(items=kept) if typed else {"items": kept}

    origin.hold()
    first = asyncio.create_task(f())
    gate = await origin.held()
    second = await joined(cache, f())
    gate.set()
    for call in (first, second, f(), f(), f()):
        items = dict(await call)["items"]
        assert items == [1]
        items.append("the caller's")
        if call is second:
            kept.append("the loader's")
    assert kept == [1, "the loader's"]
    assert origin.loads == 1


async def test_an_unserializable_result_raises_and_leaves_nothing_behind(cache):
    results = [iter([1, 2]), [1, 2]]

    @cache.cached(ttl=60)
    async def f():
        return results.pop(0)

    with pytest.raises(Unserializable, match=r"return list\(items\)"):
        await f()
    assert await f() == await f() == [1, 2]


async def test_a_refused_set_changes_nothing(cache):
    await cache.set("a", "old", ttl=60)
    with pytest.raises(Unserializable):
        await cache.set_many({"a": "new", "b": object()}, ttl=60)
    assert await cache.get_many(["a", "b"]) == {"a": "old"}


async def test_a_value_over_the_size_limit_is_returned_but_not_stored(make_cache, caplog):
    cache = make_cache(max_value_size=1000)

    @cache.cached(ttl=60, key="f")
    async def f():
        return "secret" * 1000

    assert await f() == "secret" * 1000
    assert await cache.get("f") is None
    assert "max_value_size" in caplog.text and "secret" not in caplog.text


async def test_nothing_is_unpickled_unless_the_reader_asks(cache, monkeypatch):
    await cache.set("k", Cat("Tom"), ttl=60, type=Cat, codec="pickle")
    assert await cache.get("k", type=Cat, codec="pickle") == Cat("Tom")
    unpickled = []
    monkeypatch.setattr(pickle, "loads", unpickled.append)
    assert await cache.get("k", "absent") == await cache.get("k", "absent", type=Cat) == "absent"
    assert await cache.get_or_load("k", Origin().query, ttl=60, type=Cat) == 1
    assert not unpickled


async def test_get_adopts_plain_json_that_fits_its_type(cache):
    await cache.set("plain", [1, 2], ttl=60, type=list[int])
    await cache.set("typed", Decimal(1), ttl=60, type=Decimal)
    for fits in (None, list, list[int | str]):
        assert await cache.get("plain", type=fits) == [1, 2]
    for other in (list[str], list[float], tuple[int, int], Cat):
        assert await cache.get("plain", "absent", type=other) == "absent"
    assert await cache.get("typed", type=Decimal | None) == Decimal(1)
    assert await cache.get("typed") is await cache.get("typed", type=str) is None


async def test_get_adopts_what_was_set_with_no_type_if_it_fits(cache):
    await cache.set("pets", [Cat("Tom")], ttl=60)
    assert await cache.get("pets") == await cache.get("pets", type=list[Cat]) == [Cat("Tom")]
    for other in (Cat, list[Dog], tuple[Cat, ...]):
        assert await cache.get("pets", "absent", type=other) == "absent"


async def test_compare_and_set_takes_any_value(cache):
    old, new = {1: (Cat("Tom"), float("nan"))}, {Decimal(1)}
    assert await cache.add("k", old, ttl=60)
    assert not await cache.compare_and_set("k", {1: (Cat("Tim"), float("nan"))}, 0, ttl=60)
    assert await cache.compare_and_set("k", old, new, ttl=60)
    assert await cache.get("k") == new


async def test_a_waiter_gets_a_class_that_only_the_loader_s_function_has_met(cache):
    origin = Origin()

    async def load() -> Cat:
        await origin.query()
        return Dog("Rex")

    one, other = (cache.cached(ttl=60, key="pet")(load) for _ in range(2))
    origin.hold()
    first = asyncio.create_task(one())
    gate = await origin.held()
    second = await joined(cache, other())
    gate.set()
    assert await first == await second == Dog("Rex")


class Slow:
    """Blocks the loop for longer than a lease, as encoding a huge result does."""

    def encode(self, value):
        time.sleep(0.5)
        return pickle.dumps(value)

    decode = staticmethod(pickle.loads)


@pytest.mark.parametrize(("size", "loads"), [(50_000, 1), (1, 2)], ids=["large", "small"])
async def test_a_result_that_outlasts_its_lease_to_encode_is_stored(make_cache, size, loads):
    cache, origin = make_cache(load_lease=0.3), Origin()

    @cache.cached(ttl=60, codec=Slow())
    async def f():
        return [await origin.query()] * size

    assert [len(await f()) for _ in range(3)] == [size] * 3
    assert origin.loads == loads  # Of a small one, it is not known at first.


async def test_only_the_function_s_own_set_is_a_hit_for_it(cache):
    @cache.cached(ttl=60, key="product:{id}")
    async def product(id):
        return "loaded"

    await cache.set("product:7", "set by key", ttl=60)
    assert await product(7) == "loaded"
    await product.set("set by the function", 7)
    assert await product(7) == await cache.get("product:7") == "set by the function"
