"""Promise 2 reaches all that was built from an entry or a tag, whenever the loader named it."""

import asyncio

import pytest

from asynccache import LocalTier, depends_on, untracked
from asynccache._core import dependencies
from asynccache.asgi import CacheMiddleware
from asynccache.tracking import current_load, now
from tests.helpers import Origin, copied, elsewhere, joined, outcomes, running, subscribed
from tests.integrations.web import Exchange, Site


@pytest.fixture
def origin():
    return Origin()


def around(cache, inner, name="outer", **options):
    """A cached function of `inner()` that names none of its keys or tags."""

    async def outer():
        return await inner()

    return cache.cached(60, key=name, **options)(outer)


def unstored(cache):
    return {why for stats in cache.stats().values() for why in stats.unstored}


CHANGES = {
    "key": lambda cache, row: row.invalidate(),
    "tag": lambda cache, row: cache.invalidate_tags("rows"),
    "function": lambda cache, row: row.invalidate_all(),
    "set": lambda cache, row: row.set(2),
    "refresh": lambda cache, row: row.refresh(),
    "sync": lambda cache, row: asyncio.to_thread(cache.invalidate_sync, "row:1"),
}
changes = pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)


@changes
@pytest.mark.parametrize("warm", [False, True], ids=["miss", "hit"])
async def test_a_change_to_an_inner_entry_reaches_any_depth(
    cache, cached_row, origin, change, warm
):
    row = cached_row(cache, origin)
    middle = around(cache, row, "middle")
    outer = around(cache, middle)
    if warm:
        await middle()
    assert await outer() == await outer() == 1
    await row.invalidate(2)
    assert await outer() == 1 and not unstored(cache)
    assert sum(stats.loads for stats in cache.stats().values()) == 3
    origin.version = 2
    await change(cache, row)
    assert await outer() == 2


@changes
async def test_a_change_while_the_outer_loader_runs_wins(cache, cached_row, origin, change):
    row, rest = cached_row(cache, origin), Origin()

    async def slowly():
        value = await row()
        await rest.query()
        return value

    outer = around(cache, slowly)
    first, gate = await running(rest, outer())
    origin.version = 2
    await change(cache, row)
    late = await joined(cache, outer())
    gate.set()
    assert [await first, await late, await outer()] == [1, 2, 2]


@pytest.mark.parametrize(
    "write",
    [
        lambda cache: cache.set("k", 1, ttl=60),
        lambda cache: cache.set("k", 1, ttl=60, durable=True),
        lambda cache: cache.add("k", 1, ttl=60),
        lambda cache: cache.incr("k", ttl=60),
    ],
)
async def test_a_get_is_a_dependency_whether_or_not_it_found_a_value(cache, write):
    outer = around(cache, lambda: cache.get("k"))
    assert await outer() is None
    await write(cache)
    assert await outer() == 1
    await cache.incr("k", ttl=60)
    assert await outer() == await outer() == 2
    await cache.set("k", 3, ttl=60, tags=["t"])
    assert await outer() == 3
    await cache.invalidate_tags("t")
    assert await outer() is None


@pytest.mark.parametrize(
    "through",
    [
        lambda row: asyncio.create_task(row()),
        lambda row: asyncio.wait_for(asyncio.shield(row()), 10),
        lambda row: elsewhere(row()),
    ],
    ids=["task", "shield", "thread"],
)
async def test_through_tasks_and_threads(cache, cached_row, origin, through):
    row = cached_row(cache, origin)
    outer = around(cache, lambda: through(row))
    assert await outer() == await outer() == 1 and not unstored(cache)
    origin.version = 2
    await row.invalidate()
    assert await outer() == 2


@pytest.fixture
def tagged_late(cache, origin):
    @cache.cached(60, key="late")
    async def load():
        try:
            return await origin.query()
        finally:
            depends_on("from-the-result")

    return load


async def test_a_tag_named_after_the_query(cache, origin, tagged_late):
    assert await outcomes(tagged_late() for _ in range(50)) == [1] * 50
    assert (await elsewhere(tagged_late()), origin.loads) == (1, 1)
    assert (await cache.inspect("late")).tags == ("from-the-result",)
    origin.version = 2
    await cache.invalidate_tags("from-the-result")
    assert await tagged_late() == await tagged_late() == 2 and origin.loads == 2


@pytest.mark.parametrize("fails", [False, True])
async def test_it_is_safe_against_an_invalidation_during_the_load(
    cache, origin, tagged_late, fails
):
    origin.error = KeyError() if fails else None
    first, gate = await running(origin, tagged_late())
    origin.version, origin.error = 2, None
    await elsewhere(cache.invalidate_tags("from-the-result"))
    late = await joined(cache, tagged_late())
    gate.set()
    assert await outcomes([late, tagged_late()]) == [2, 2]
    assert isinstance((await outcomes([first]))[0], KeyError if fails else int)


@pytest.mark.parametrize("where", ["here", "elsewhere"])
async def test_an_outer_call_inherits_from_a_load_that_it_waited_for(
    cache, origin, tagged_late, where
):
    outer = around(cache, tagged_late)
    origin.hold()
    first, gate = await running(origin, tagged_late())
    if where == "here":
        second = await joined(cache, outer())
    else:
        second = asyncio.ensure_future(elsewhere(outer()))
        await asyncio.wait([second], timeout=0.1)
    gate.set()
    assert await outcomes([first, second]) == [1, 1]
    origin.version = 2
    await cache.invalidate_tags("from-the-result")
    assert await outer() == 2


async def test_a_caller_that_catches_an_error_depends_on_what_led_to_it(cache, origin, tagged_late):
    async def or_none():
        return (await outcomes([tagged_late()]))[0] == 1 or None

    outer, origin.error = around(cache, or_none), KeyError()
    assert await outer() is None
    origin.error = None
    assert await outer() is None
    await cache.invalidate_tags("from-the-result")
    assert await outer() is True


async def test_a_tag_named_before_the_load_still_counts_from_then(cache, origin, tagged_late):
    outer = around(cache, tagged_late, tags=["own"])
    first, gate = await running(origin, outer())
    await elsewhere(cache.invalidate_tags("own"))
    gate.set()
    await first
    assert await cache.get("outer") is None


@pytest.mark.parametrize("how", ["add", "rebuild"])
async def test_a_result_built_on_a_filter_s_absent_goes_when_that_changes(cache, origin, how):
    await (known := cache.bloom("known", capacity=100)).rebuild([])

    @cache.cached(60, key="row:{id}", exists=known.might_contain)
    async def row(id):
        return await origin.query()

    outer = around(cache, lambda: row(7))
    assert await outer() is None and (await cache.inspect("outer")).state == "fresh"
    await (known.add(7) if how == "add" else known.rebuild([7]))
    assert await outer() == 1


async def test_untracked_opts_out(cache, cached_row, origin):
    row = cached_row(cache, origin)

    async def loosely():
        with untracked():
            depends_on("rows")
            return await row()

    outer = around(cache, loosely)
    await outer()
    origin.version = 2
    await cache.invalidate_tags("rows")
    assert [await outer(), await row()] == [1, 2]


async def test_depends_on_checks_its_tags_also_outside_a_loader():
    depends_on("nothing")
    with pytest.raises(TypeError, match="each of tags must be a str, not list; unpack"):
        depends_on(["a"])


@pytest.fixture
def from_a_snapshot(cache, origin):
    @cache.cached(60, key="row", tags=["rows"], ignore=["snapshot"])
    async def load(snapshot):
        version, taken = snapshot
        current_load().data_from(taken)
        depends_on("late")
        await origin.query()
        return version

    return load


@pytest.mark.parametrize(
    "change",
    [
        lambda cache, load: cache.invalidate("row"),
        lambda cache, load: cache.invalidate_tags("rows"),
        lambda cache, load: cache.invalidate_tags("late"),
        lambda cache, load: load.invalidate_all(),
        lambda cache, load: cache.clear(),
    ],
)
async def test_data_from_before_an_invalidation_is_neither_stored_nor_shared(
    cache, origin, from_a_snapshot, change
):
    await cache.get_or_load("opens the journal", origin.query, ttl=60)
    old = 1, now()
    await change(cache, from_a_snapshot)
    await asyncio.sleep(0.01)  # Longer than the doubt about Redis's clock.
    # Both begin before the load does, and after the invalidation.
    calls = from_a_snapshot(old), from_a_snapshot((2, now()))
    assert await outcomes(calls) == [1, 2]
    assert await from_a_snapshot(old) == 2


async def test_old_data_is_stored_if_nothing_of_its_own_has_changed(cache, origin, from_a_snapshot):
    await cache.get_or_load("opens the journal", origin.query, ttl=60)
    await cache.invalidate("another")
    old = 1, now()
    await cache.invalidate("another")
    assert [await from_a_snapshot(old), await from_a_snapshot((2, now()))] == [1, 1]


@pytest.mark.parametrize("option", ["stale_for", "stale_if_error"])
async def test_a_result_built_on_an_expired_one_is_not_stored(cache, cached_row, origin, option):
    row = cached_row(cache, origin, ttl=0.001, **{option: 60})
    outer = around(cache, around(cache, row, "middle"))
    await row()
    await asyncio.sleep(0.01)
    origin.error = OSError()
    assert await outer() == 1
    assert unstored(cache) == {"stale_input"}
    assert (await cache.inspect("outer")).state == "absent"


async def test_nor_is_one_that_an_expired_value_led_to_through_an_error(cache, cached_row, origin):
    row = cached_row(cache, origin, ttl=0.001, stale_if_error=60)

    async def deny():
        raise PermissionError(await row())

    middle = around(cache, deny, "middle")

    async def caught():
        return type((await outcomes([middle()]))[0]).__name__

    await row()
    await asyncio.sleep(0.01)
    origin.error = OSError()
    assert await around(cache, caught)() == "PermissionError"
    assert (await cache.inspect("outer")).state == "absent"


async def test_a_loader_waits_for_the_refresh_of_an_expired_value(cache, cached_row, origin):
    row = cached_row(cache, origin, ttl=0.001, stale_for=60)
    outer = around(cache, row)
    await row()
    await asyncio.sleep(0.01)
    origin.version = 2
    assert await outer() == await outer() == 2 and origin.loads == 2
    await asyncio.sleep(0.01)
    origin.error = OSError()
    assert await outer.refresh() == 2
    assert (await cache.inspect("outer")).state == "absent", "what a refresh cannot replace goes"


async def test_a_loader_may_refresh_another_function(cache, cached_row, origin):
    row = cached_row(cache, origin)
    outer = around(cache, row.refresh)
    assert await outer() == await outer() == 1 and origin.loads == 1
    origin.version = 2
    await row.invalidate()
    assert await outer() == 2


async def test_an_inner_result_that_is_not_stored_still_passes_on_its_reads(
    cache, cached_row, origin
):
    row = cached_row(cache, origin)

    @cache.cached(60)
    async def search(filters):
        return await row(filters.pop("id"))

    outer = around(cache, lambda: search({"id": 1}))
    await outer()
    origin.version = 2
    await row.invalidate()
    assert await outer() == 2


async def test_callers_whose_data_is_all_too_old_do_not_load_in_single_file(
    cache, origin, from_a_snapshot
):
    await cache.get_or_load("opens the journal", origin.query, ttl=60)
    old = 1, now()
    await cache.invalidate("row")
    origin.hold(10)
    calls = asyncio.gather(*(from_a_snapshot(old) for _ in range(10)))
    for together in (1, 1, 8):
        for gate in [await origin.held() for _ in range(together)]:
            gate.set()
    assert await calls == [1] * 10


async def test_an_inner_lifetime_does_not_pass_up(cache, cached_row, origin):
    outer = around(cache, cached_row(cache, origin, ttl=0.01))
    await outer()
    await asyncio.sleep(0.05)
    assert (await outer(), origin.loads) == (1, 1)


async def test_a_local_copy_goes_with_what_it_was_built_from(make_cache, cached_row, origin):
    cache = make_cache(local=LocalTier(max_staleness=60))
    await subscribed(cache)
    outer = around(cache, cached_row(cache, origin))
    for origin.version, change in enumerate([cache.invalidate_soon, cache.invalidate], start=1):
        await asyncio.sleep(0) if (sent := change("row:1")) is None else await sent
        assert await outer() == await copied(cache, outer) == origin.version


async def test_too_many_dependencies_widen_and_none_is_dropped(cache, origin):
    count = dependencies.MOST_DEPENDENCIES + 200
    keys = [f"row:{id}" for id in range(count)]

    async def many():
        await cache.get_many(keys)
        depends_on("few:1")
        return await origin.query()

    outer = around(cache, many)
    assert await outer() == await outer() == 1 and origin.loads == 1
    for origin.version, key in enumerate([keys[0], keys[count // 2], keys[-1]], start=2):
        await cache.invalidate(key)
        assert await outer() == origin.version
    await cache.invalidate("row:0")
    task, gate = await running(origin, outer())
    origin.version = 9
    await cache.invalidate(keys[7])
    gate.set()
    assert [await task, await outer()] == [4, 9]


async def test_a_result_whose_dependencies_cannot_be_widened_is_not_stored(cache, origin):
    @cache.cached_many(60, over="ids", key="row:{ids}")
    async def rows(ids):
        depends_on(*(f"kind{kind}:1" for kind in range(400)))
        return dict.fromkeys(ids, await origin.query())

    assert len(await rows(range(1000))) == 1000
    assert unstored(cache) == {"dependencies"}
    assert (await cache.inspect("row:0")).state == "absent"


async def test_a_page_depends_on_the_calls_that_rendered_it(cache, cached_row, origin):
    site = Site()
    site.query = cached_row(cache, origin)
    app = CacheMiddleware(site, cache=cache, routes={"/": 60})
    assert [(await Exchange(app, "/")).content for _ in range(2)] == [b"v1 #1"] * 2
    origin.version = 2
    await cache.invalidate("row:1")
    assert (await Exchange(app, "/")).content == b"v2 #2"
