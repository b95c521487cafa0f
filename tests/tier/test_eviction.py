"""The local tier's map keeps its bounds, and its hot entries through a scan."""

import random
from dataclasses import dataclass

import pytest

from asynccache._core.eviction import BoundedMap


@dataclass
class Item:
    size: int
    used: bool = False


def touch(table, key, size=1):
    """Read through the map. True on a hit."""
    name = str(key).encode()
    if item := table.items.get(name):
        item.used = True
    else:
        table.put(name, Item(size))
    return item is not None


@pytest.mark.parametrize("seed", range(5))
def test_both_bounds_hold_under_any_mix_of_operations(seed):
    chance, table = random.Random(seed), BoundedMap(30, 1000)
    for _ in range(5000):
        key, roll = chance.randrange(100), chance.random()
        name, size = str(key).encode(), chance.choice([1, 1, 1, 10, 50, 400, 1000])
        if roll < 0.7:
            touch(table, key, size)
        elif roll < 0.9:
            table.put(name, item := Item(size))
            assert table.items[name] is item
        elif roll < 0.998:
            table.remove(name)
            assert name not in table.items
        else:
            table.clear()
        assert len(table.items) <= 30
        assert table.size == sum(item.size for item in table.items.values()) <= 1000


@pytest.mark.parametrize("bounds", [(100, 10**9), (10**9, 100)], ids=["entries", "bytes"])
def test_a_scan_does_not_evict_what_is_in_use(bounds):
    table, hot = BoundedMap(*bounds), range(80)
    for key in [*hot, *hot, *range(1000, 11_000)]:
        touch(table, key)
    assert all(touch(table, key) for key in hot)


def test_a_new_working_set_replaces_the_old_one():
    table = BoundedMap(100, 10**9)
    for key in [*range(100)] * 3 + [*range(1000, 1080)] * 5:
        touch(table, key)
    assert all(touch(table, key) for key in range(1000, 1080))


def test_an_item_that_is_too_large_evicts_only_its_predecessor():
    table = BoundedMap(10, 100)
    table.put(b"a", Item(10))
    table.put(b"b", Item(10))
    table.put(b"a", Item(101))
    assert list(table.items) == [b"b"]


def test_a_map_of_one():
    table = BoundedMap(1, 100)
    assert [touch(table, key) for key in "aabbab"] == [False, True, False, True, False, False]
