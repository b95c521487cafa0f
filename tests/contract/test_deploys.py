"""While a deploy runs two shapes of a type, each is cached, and one invalidation reaches both."""

import asyncio
import dataclasses
from typing import Any

import pytest

from asynccache._values.wrappers import MOST_SHAPES
from tests.helpers import Origin, running, until


@pytest.fixture
def origin():
    return Origin()


@pytest.fixture
def deploy(cache, origin):
    """Defines the function as a version of the program does whose record has these fields too."""
    earlier = []

    def deploy(*fields, annotated=True, tags=("products",), ttl=60, batch=False):
        product = dataclasses.make_dataclass("Product", ["version", *fields])
        options = {"ttl": ttl, "key": "product:{id}", "tags": tags, "jitter": 0}

        async def get(id):
            return product(await origin.query(), *fields)

        async def get_many(id):
            return dict.fromkeys(id, await get(id))

        get.__annotations__["return"] = product if annotated else Any
        get_many.__annotations__["return"] = dict[int, product]
        if batch:
            earlier.append(cache.cached_many(over="id", shares=earlier, **options)(get_many))
        else:
            earlier.append(cache.cached(shares=earlier, **options)(get))
        return earlier[-1]

    return deploy


async def versions(*functions):
    return [(await function(7)).version for function in functions]


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("tags", [["products"], ["products", "added"]])
async def test_each_shape_is_loaded_once(cache, url, deploy, origin, tags, local):
    cache.configure(url, local=local)
    old, new = deploy(), deploy("stock", tags=tags)
    for _ in range(20):
        assert vars(await old(7)) == {"version": 1}
        assert vars(await new(7)) == {"version": 1, "stock": "stock"}
    assert origin.loads == 2


async def test_so_is_each_that_no_annotation_names(deploy, origin, monkeypatch):
    old, new = deploy(annotated=False), deploy("stock", annotated=False)
    # In one process each would find the other's class, as no worker of a real deploy can.
    monkeypatch.setattr("asynccache._values.classes.Classes._all_admitted", lambda _: ())
    for _ in range(20):
        assert [len(vars(await old(7))), len(vars(await new(7)))] == [1, 2]
    assert origin.loads == 2


async def test_so_is_each_of_a_batch(deploy, origin):
    old, new = deploy(batch=True), deploy("stock", batch=True)
    for _ in range(20):
        assert [len(vars((await each([1, 2]))[2])) for each in (old, new)] == [1, 2]
    assert origin.loads == 2


async def test_shapes_that_miss_together_are_both_kept(deploy, origin):
    old, new = deploy(), deploy("stock")
    await asyncio.gather(old(7), new(7))
    await versions(old, new)
    assert origin.loads == 2


WAYS = {
    "key": lambda cache, function: function.invalidate(7),
    "tag": lambda cache, function: cache.invalidate_tags("products"),
    "function": lambda cache, function: function.invalidate_all(),
    "refresh": lambda cache, function: function.refresh(7),
    "set": lambda cache, function: cache.set("product:7", 0, ttl=60),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
async def test_one_invalidation_reaches_both(cache, deploy, origin, way):
    old, new = deploy(), deploy("stock")
    await versions(old, new)
    for origin.version, sender in [(2, old), (3, new)]:
        await way(cache, sender)
        assert await versions(old, new) == [origin.version] * 2


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
async def test_a_shape_that_is_invalidated_during_the_others_load_is_not_kept(
    cache, deploy, origin, way
):
    old, new = deploy(), deploy("stock")
    await old(7)
    task, gate = await running(origin, new(7))
    origin.version = 2
    await way(cache, old)
    gate.set()
    await task
    assert await versions(old, new) == [2, 2]


async def test_a_shape_is_not_kept_without_a_tag_of_its_own(cache, deploy, origin):
    old, new = deploy(tags=["products", "removed"]), deploy("stock")
    await versions(old, new)
    origin.version = 2
    await cache.invalidate_tags("removed")
    assert await versions(deploy("third", tags=["products", "removed"]), old) == [2, 2]


async def test_a_shape_does_not_outlive_its_own_ttl(cache, deploy, origin):
    old, new = deploy(ttl=0.3), deploy("stock", ttl=600)
    await versions(old, new)
    origin.version = 2

    async def reloaded():
        return await versions(old) == [2]

    await until(reloaded)


async def test_the_oldest_of_many_shapes_is_dropped(deploy, origin):
    first, *rest = (deploy(f"field_{n}") for n in range(MOST_SHAPES + 1))
    await versions(first, *rest, *rest)
    assert origin.loads == MOST_SHAPES + 1
    await first(7)
    assert origin.loads == MOST_SHAPES + 2
