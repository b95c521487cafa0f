"""`cached_many`, as one caller sees it. Races are in `tests/batches`."""

import asyncio
import inspect
from contextvars import ContextVar
from dataclasses import dataclass
from decimal import Decimal

import pytest

from asynccache import LoadTimeout, LocalTier, Unserializable, keep_private
from tests.batches.helpers import Rows, cached_rows
from tests.helpers import cached_row, copied, running, settled, subscribed, total, until


@dataclass
class Product:
    id: int
    prices: list[Decimal]


@pytest.fixture
def origin():
    return Rows()


@pytest.fixture(params=[True, False], ids=["detached", "inline"])
def detach(request):
    return request.param


async def expired(cache, *ids):
    async def gone():
        return not await cache.get_many([f"row:{id}" for id in ids])

    await until(gone)


async def test_only_the_missing_ids_are_loaded_in_one_call(cache, origin, detach):
    rows = cached_rows(cache, origin, detach=detach)
    assert await rows([1, 2]) == {1: 1, 2: 1}
    origin.version = 2
    assert list((await rows([4, 2, 3, 2, 1])).items()) == [(4, 2), (2, 1), (3, 2), (1, 1)]
    assert await rows(ids=iter([1, 4])) == {1: 1, 4: 2}
    assert await rows([]) == {}
    assert origin.asked == [[1, 2], [3, 4]]
    assert [total(cache, name) for name in ("hits", "misses", "loads")] == [4, 4, 2]
    assert inspect.iscoroutinefunction(rows)


async def test_a_large_batch_is_one_call_of_the_loader(cache, origin):
    rows, ids = cached_rows(cache, origin), list(range(700))
    assert await rows(ids) == await rows(ids) == dict.fromkeys(ids, 1)
    assert origin.asked == [ids]


@pytest.mark.parametrize(("none_ttl", "loads"), [(60, 1), (0, 2)])
async def test_an_absent_id_is_left_out_and_cached(cache, origin, none_ttl, loads):
    rows = cached_rows(cache, origin, none_ttl=none_ttl)
    origin.version = 0
    assert await rows([1, -1]) == await rows([1, -1]) == {1: 0}
    assert origin.loads == loads


async def test_entries_are_shared_with_a_cached_function(cache):
    loaded = []

    @cache.cached(60, key="product:{id}")
    async def one(id: int) -> Product | None:
        loaded.append(id)
        return Product(id, [Decimal("1.50")])

    @cache.cached_many(60, over="ids", key="product:{ids}")
    async def many(ids: list[int]) -> dict[int, Product]:
        loaded.append(ids)
        return {2: Product(2, [Decimal("2.50")])}

    first = await one(1)
    found = await many([1, 2, 3])
    assert found == {1: first, 2: Product(2, [Decimal("2.50")])}
    assert [await one(2), await one(3)] == [found[2], None]
    assert loaded == [1, [2, 3]]
    await one.invalidate_all()
    await many([1, 2])
    assert loaded[2:] == [[1, 2]]


async def test_each_way_to_invalidate(cache, origin):
    rows = cached_rows(cache, origin, tags=["rows", "row:{ids}"])
    await rows([1, 2, 3])
    for invalidation, ids in [
        (rows.invalidate([1, 3]), [1, 3]),
        (cache.invalidate(rows.key(2)), [2]),
        (cache.invalidate_tags("row:3"), [3]),
        (cache.invalidate_tags("rows"), [1, 2, 3]),
        (rows.invalidate_all(), [1, 2, 3]),
        (cache.clear(), [1, 2, 3]),
    ]:
        origin.asked.clear()
        assert await invalidation
        await rows([1, 2, 3])
        assert origin.asked == [ids]


async def test_set_refresh_uncached_and_bypass(cache, origin):
    rows = cached_rows(cache, origin)
    assert await rows.set(9, 1)
    assert await rows([1, 2]) == {1: 9, 2: 1}
    origin.version = 2
    assert await rows.uncached([1]) == {1: 2}
    with cache.bypass():
        assert await rows([1, 3, -1]) == {1: 2, 3: 2}
        assert await rows.refresh([1]) == {1: 2}
    origin.version = 3
    assert await rows.refresh([2, -1]) == {2: 3}
    origin.version = 4
    assert await rows([1, 2, 3]) == {1: 9, 2: 3, 3: 4}


async def test_a_method_with_other_arguments_and_vary(cache):
    language = ContextVar("language", default="en")

    class Shop:
        def __init__(self, tenant):
            self.tenant, self.sessions = tenant, []

        @cache.cached_many(
            60,
            over="ids",
            key="{self.tenant}:{language}:{ids}",
            tags=["shop:{self.tenant}"],
            ignore=["session"],
            vary={"language": language.get},
        )
        async def names(self, session, *, ids: list[int]) -> dict[int, str]:
            self.sessions.append(session)
            return {id: f"{self.tenant} {language.get()}" for id in ids}

    a, b = Shop("a"), Shop("b")
    assert await a.names("first", ids=[1]) == await a.names("hit", ids=[1]) == {1: "a en"}
    assert await b.names("other", ids=[1]) == {1: "b en"}
    assert a.names.key(ids=1) == "a:en:1"
    await a.names.invalidate(ids=[1])
    await a.names("second", ids=[1])
    await a.names.set("set", ids=1)
    assert await a.names("hit", ids=[1]) == {1: "set"}
    await cache.invalidate_tags("shop:a")
    await a.names("third", ids=[1])
    language.set("nl")
    assert await a.names("fourth", ids=[1]) == {1: "a nl"}
    assert a.sessions == ["first", "second", "third", "fourth"]


async def test_stale_entries_are_served_while_one_refresh_runs(cache, origin, detach):
    def ttl(version):
        return 0.01 if version == 1 else 60

    rows = cached_rows(cache, origin, ttl, stale_for=60, detach=detach)
    await rows([1, 2])
    await expired(cache, 1, 2)
    origin.version = 2
    first, gate = await running(origin, rows([1, 2]))
    assert await rows([2, 1, 3]) == {1: 1, 2: 1, 3: 2}
    gate.set()
    assert await first == dict.fromkeys([1, 2], 1 if detach else 2)
    await settled(cache)
    assert await rows([1, 2]) == {1: 2, 2: 2}
    assert origin.asked == [[1, 2], [1, 2], [3]]


async def test_a_failed_refresh_leaves_the_stale_entries(cache, origin, detach, caplog):
    rows = cached_rows(cache, origin, 0.01, stale_for=60, detach=detach)
    await rows([1, 2])
    await expired(cache, 1, 2)
    origin.error = ConnectionError()
    assert await rows([1, 2]) == {1: 1, 2: 1}
    await settled(cache)
    assert origin.loads == 2
    assert "rows failed: ConnectionError" in caplog.text


async def test_stale_if_error_must_cover_every_id(cache, origin):
    rows = cached_rows(cache, origin, 0.01, stale_if_error=60, fallback=lambda ids: {})
    await rows([1, 2])
    await expired(cache, 1, 2)
    origin.error = ConnectionError()
    assert await rows([1, 2]) == {1: 1, 2: 1}
    with pytest.raises(ConnectionError):
        await rows([1, 3])


async def test_the_local_tier_answers_for_the_ids_that_it_has(make_cache, origin):
    cache = make_cache(local=LocalTier(max_staleness=60))
    rows = cached_rows(cache, origin)
    await subscribed(cache)
    for id in (1, -1):
        await copied(cache, lambda id=id: rows([id]))
    before = total(cache, "local_hits")
    assert await rows([1, -1, 2]) == {1: 1, 2: 1}
    assert total(cache, "local_hits") == before + 2

    @cache.cached(60)
    async def outer() -> int:
        return (await rows([1]))[1]

    assert await outer() == 1
    assert total(cache, "local_hits") == before + 2, "a loader must not read copies"
    origin.version = 2
    await rows.invalidate([1])
    assert await rows([1, 2]) == {1: 2, 2: 1}


async def test_exists_is_asked_about_the_missing_ids(cache, origin):
    bloom = cache.bloom("ids", capacity=1000, error_rate=1e-6)
    rows = cached_rows(cache, origin, exists=bloom.might_contain_many)
    await bloom.rebuild([1, 3])
    await rows.set(9, 4)
    assert await rows([1, 2, 3, 4]) == {1: 1, 3: 1, 4: 9}
    assert await rows([2]) == {}
    assert (origin.asked, total(cache, "refused")) == ([[1, 3]], 2)
    await bloom.add(2)
    assert await rows([2]) == {2: 1}


async def test_an_error_passes_through_and_nothing_is_stored(cache, origin, detach):
    rows = cached_rows(cache, origin, detach=detach)
    origin.error = TimeoutError("the driver's own")
    with pytest.raises(TimeoutError) as raised:
        await rows([1, 2])
    assert raised.value is origin.error
    origin.error = None
    assert await rows([1, 2]) == {1: 1, 2: 1}


async def test_a_slow_loader_times_out_or_falls_back(cache, origin, detach):
    await cached_row(cache, origin)(1)
    options = {"detach": detach, "load_timeout": 0.05}
    origin.hold(2)
    with pytest.raises(LoadTimeout):
        await cached_rows(cache, origin, **options)([1, 2])
    rows = cached_rows(cache, origin, fallback=lambda ids: dict.fromkeys(ids, 0), **options)
    assert await rows([1, 2]) == {1: 1, 2: 0}
    origin.hold(0)
    assert await cached_rows(cache, origin)([2]) == {2: 1}


async def test_a_result_that_used_a_fallback_or_is_private_is_not_stored(cache, origin, detach):
    @cache.cached_many(60, over="ids", key="slow:{ids}", load_timeout=0.01, fallback=lambda _: {})
    async def slow(ids: list[int]) -> dict[int, int]:
        await asyncio.Event().wait()

    @cache.cached_many(60, over="ids", key="mine:{ids}", detach=detach)
    async def private(ids: list[int]) -> dict[int, int]:
        keep_private()
        return {}

    @cache.cached_many(60, over="ids", key="outer:{ids}", ignore=["inner"], detach=detach)
    async def outer(inner, ids: list[int]) -> dict[int, int]:
        await inner(ids)
        return await origin.select(ids)

    for inner in (slow, private, slow):
        assert await outer(inner, [1, 2]) == {1: 1, 2: 1}
    assert origin.loads == 3


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        ([1], TypeError, "must return a dict"),
        ({"1": 1}, TypeError, "Use one type for both"),
        ({1: object()}, Unserializable, "object"),
    ],
)
async def test_a_bad_result_is_an_error_and_not_an_absent_row(cache, result, error, message):
    @cache.cached_many(60, over="ids", key="row:{ids}")
    async def rows(ids):
        return result

    with pytest.raises(error, match=message):
        await rows([1])
    assert await cache.get("row:1", "nothing") == "nothing"


async def test_bad_options_and_arguments(make_cache, origin):
    cache = make_cache("memory://")
    with pytest.raises(ValueError, match="over must name"):
        cached_rows(cache, origin, over="id")
    with pytest.raises(ValueError, match=r"must have \{ids\}"):
        cached_rows(cache, origin, key="rows", ignore=["ids"])
    rows = cached_rows(cache, origin, exists=lambda ids: True)
    for call, message in [
        (rows("12"), "bare string"),
        (rows(1), "must be a list, not int"),
        (rows.invalidate(1), "must be a list, not int"),
        (rows.set(9, [1]), "one id, not a list"),
        (rows([1]), "a bool for each id"),
    ]:
        with pytest.raises(TypeError, match=message):
            await call
    with pytest.raises(TypeError, match="one id, not a list"):
        rows.key([1])
