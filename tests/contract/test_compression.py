"""`compress=` changes what is stored, and nothing that a caller gets."""

import pytest

from tests.helpers import Origin
from tests.pure.values import Cat


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("codec", [None, "pickle"])
async def test_compression_is_the_writer_s_choice(make_cache, local, codec):
    cache, pets = (
        make_cache(local=local, max_value_size=50_000),
        [Cat(f"n{n}") for n in range(9999)],
    )
    origin = Origin()

    async def load() -> list[Cat]:
        await origin.query()
        return pets

    plain = cache.cached(ttl=60, key="pets", codec=codec)(load)
    small = cache.cached(ttl=60, key="pets", codec=codec, compress=True)(load)
    assert await plain() == pets and (await cache.inspect("pets")).state == "absent"
    assert await small() == await small() == await plain() == pets
    assert await cache.get("pets", type=list[Cat], codec=codec) == pets
    assert origin.loads == 2
    assert await small.set(pets[1:]) and await plain() == pets[1:]


async def test_a_cache_may_compress_all_that_is_large(make_cache):
    cache, text = make_cache(compress=True), "tea " * 10_000

    async def load():
        return text

    await cache.set("set", text, ttl=60)
    await cache.add("added", text, ttl=60)
    await cache.get_or_load("loaded", load, ttl=60)
    await cache.cached(ttl=60, key="whole", compress=False)(load)()
    for key in ("set", "added", "loaded", "whole"):
        assert await cache.get(key) == text
        assert ((await cache.inspect(key)).size > len(text) / 20) == (key == "whole")
    assert [await cache.incr("n", ttl=60) for _ in range(2)] == [1, 2]
