"""Rebuilds set bits in Python and additions in Lua, so the two must agree exactly."""

import random
import struct

import pytest

from asynccache._bloom.bitmap import MAX_BYTES, Bitmap, first_layer, hash_of, layer_size
from asynccache._keys.names import stored_name

MARK = 22


def stored(bitmap):
    shape = struct.pack(">BBdd", bitmap.probes, len(bitmap.layers), bitmap.capacity, bitmap.count)
    return shape + b"".join(bitmap.layers)


@pytest.mark.parametrize(
    ("capacity", "error_rate", "layers_that_fit"),
    [(1000, 0.5, None), (1001, 0.001, None), (1234, 1e-12, None), (1000, 0.01, 2)],
)
async def test_lua_and_python_agree_bit_for_bit(
    cache, raw, namespace, monkeypatch, capacity, error_rate, layers_that_fit
):
    _, probes = shape = first_layer(capacity, error_rate)
    if layers_that_fit:
        limit = sum(layer_size(capacity << at, probes + at) for at in range(layers_that_fit))
        monkeypatch.setattr("asynccache._bloom.bitmap.MAX_BYTES", limit)
        monkeypatch.setattr("asynccache._bloom.redis.MAX_BYTES", limit)
    bloom, bitmap = cache.bloom("ids", capacity=capacity, error_rate=error_rate), Bitmap(*shape)
    await bloom.rebuild([])
    # Each item comes twice, so that a known one also meets each layer when it is just full.
    items = [id for id in range(4 * capacity + 500) for _ in range(2)]
    for start in range(0, len(items), 250):
        await bloom.add(*(piece := items[start : start + 250]))
        for item in piece:
            bitmap.add(hash_of(item))
        assert raw.get(f"{namespace}:b:{{ids}}")[MARK:] == stored(bitmap)
    assert len(bitmap.layers) == (layers_that_fit or 3)
    asked = range(-500, 500)
    assert await bloom.might_contain_many(asked) == [hash_of(id) in bitmap for id in asked]


async def test_they_agree_on_the_largest_hashes_in_a_filter_of_many_uploads(cache, raw, namespace):
    chance, name = random.Random(1), stored_name(b"b", "ids")
    hashes = [b"\xff" * 15, bytes(15), *(chance.randbytes(15) for _ in range(400))]
    bitmap, filters = Bitmap(*first_layer(100_000, 1e-12)), cache._lifetime.engine().filters
    for digest in hashes[200:]:
        bitmap.add(digest)
    await filters.begin(name, bytes(16))
    assert await filters.install(name, bytes(16), bitmap)
    await filters.add(name, b"".join(hashes[:200]))
    for digest in hashes[:200]:
        bitmap.add(digest)
    assert raw.get(f"{namespace}:b:{{ids}}")[MARK:] == stored(bitmap)


def test_known_items_do_not_make_it_grow():
    bitmap = Bitmap(*first_layer(1000, 1e-9))
    for id in [*range(1000), *range(1000)]:
        bitmap.add(hash_of(id))
    assert (len(bitmap.layers), bitmap.count) == (1, 1000)


def test_the_error_rate_holds_at_thirty_times_the_capacity():
    bitmap = Bitmap(*first_layer(1000, 0.01))
    for id in range(30_000):
        bitmap.add(hash_of(id))
    assert sum(hash_of(-id) in bitmap for id in range(1, 30_001)) <= 0.01 * 30_000


def test_sizes():
    assert layer_size(*first_layer(1_000_000, 0.001)) < 2**21 - 100
    assert MAX_BYTES * 8 + 1000 < 2**32, "the largest offset that SETBIT takes"
