"""Old values while the origin fails, says no or is slow."""

import asyncio

import pytest

from asynccache import Cache, keep_private
from tests.helpers import (
    Origin,
    elsewhere,
    joined,
    outcomes,
    running,
    settled,
    soon,
    total,
    until,
)


class Refused(Exception):
    status_code = 401


@pytest.fixture
def origin():
    return Origin()


@pytest.fixture(autouse=True)
def long_back_off(monkeypatch):
    monkeypatch.setattr("asynccache._core.leases._FIRST_BACKOFF", 30)


async def test_all_processes_leave_a_failing_origin_alone(cache, origin, expired):
    row = await expired(cache, origin, stale_if_error=60)
    origin.error = OSError()

    async def fifty():
        return [await row() for _ in range(25)] + await outcomes(row() for _ in range(25))

    assert await asyncio.gather(fifty(), elsewhere(fifty())) == [[1] * 50] * 2
    assert (origin.loads, total(cache, "stale_hits")) == (1, 100)


async def test_a_caller_with_no_old_value_is_not_held_back(cache, origin, expired, cached_row):
    row = await expired(cache, origin, stale_if_error=60)
    origin.error = OSError()
    await row()
    origin.error = None
    assert await outcomes([row(), cached_row(cache, origin)()]) == [1, 2]


async def test_an_invalidation_ends_the_back_off(cache, origin, expired):
    row = await expired(cache, origin, stale_if_error=60)
    origin.error = OSError()
    await row()
    await cache.invalidate_tags("rows")
    with pytest.raises(OSError):
        await row()


@pytest.mark.parametrize("detach", [True, False])
@pytest.mark.parametrize("option", ["stale_for", "stale_if_error"])
async def test_an_answer_of_no_ends_the_old_value(cache, origin, expired, option, detach):
    row = await expired(cache, origin, detach=detach, **{option: 60})
    origin.error = Refused()
    (first,) = await outcomes([row()])
    assert first == 1 if detach and option == "stale_for" else type(first) is Refused
    await settled(cache)
    origin.error = OSError()
    with pytest.raises(OSError):
        await row()


async def test_waiters_get_the_answer_of_no_too(cache, origin, expired):
    row = await expired(cache, origin, stale_if_error=60)
    origin.error = Refused()
    first, gate = await running(origin, row())
    second = await joined(cache, row())
    gate.set()
    assert [*map(type, await outcomes([first, second]))] == [Refused] * 2


@pytest.mark.parametrize(
    ("stale_on", "error", "covered"),
    [
        (OSError, ConnectionError(), True),
        (OSError, KeyError(), False),
        ((KeyError, Refused), Refused(), True),
        (KeyError | OSError, OSError(), True),
        (lambda error: error.args[0], KeyError(True), True),
        (lambda error: error.args[0], KeyError(False), False),
        (lambda error: error.args[0], KeyError(), False),
    ],
    ids=range(7),
)
async def test_stale_on_chooses_the_errors(cache, origin, expired, stale_on, error, covered):
    row = await expired(cache, origin, stale_if_error=60, stale_on=stale_on)
    origin.error = error
    assert await outcomes([row()]) == [1 if covered else error]


async def test_a_timeout_is_covered_whatever_stale_on_says(cache, origin, expired, cached_row):
    await expired(cache, origin, stale_if_error=60)
    origin.hold()
    row = cached_row(cache, origin, stale_if_error=60, stale_on=KeyError, load_timeout=0.05)
    assert await row() == 1


async def test_after_soft_timeout_callers_get_the_old_value_and_the_load_goes_on(
    cache, origin, expired
):
    row = await expired(cache, origin, stale_if_error=60, soft_timeout=0.01)
    first, gate = await running(origin, row())
    assert [await soon(first), await soon(row()), await elsewhere(soon(row()))] == [1, 1, 1]
    assert total(cache, "stale_hits") == 3
    gate.set()
    await settled(cache)
    assert [await row(), origin.loads] == [2, 1]


async def test_a_reload_within_soft_timeout_is_waited_for(cache, origin, expired):
    row = await expired(cache, origin, stale_if_error=600, soft_timeout=60)
    first, gate = await running(origin, row())
    await asyncio.sleep(0.05)
    gate.set()
    assert await first == 2


async def test_a_late_caller_does_not_wait_for_a_load_that_is_slow_already(cache, origin, expired):
    row = await expired(cache, origin, stale_if_error=600, soft_timeout=60)
    first, gate = await running(origin, row())
    (load,) = cache._lifetime.engine().table.loads
    load.since -= 60
    load.owner.timeout = 600
    assert [await soon(row()), await soon(first)] == [1, 1]
    gate.set()


async def test_a_caller_whose_objects_the_loader_uses_stays_with_it(cache, origin, expired):
    row = await expired(cache, origin, stale_if_error=60, soft_timeout=0, detach=False)
    runner, gate = await running(origin, row())
    assert await soon(row()) == 1
    assert not runner.done()
    gate.set()
    assert [await runner, origin.loads] == [2, 1]


async def test_soft_timeout_never_serves_an_invalidated_value(cache, origin, expired):
    row = await expired(cache, origin, stale_if_error=60, soft_timeout=0)
    await cache.invalidate_tags("rows")
    first, gate = await running(origin, row())
    await asyncio.sleep(0.05)
    gate.set()
    assert await first == 2


async def test_what_is_built_from_a_deferred_value_is_not_stored(cache, origin, expired):
    row = await expired(cache, origin, stale_if_error=60)
    origin.error = OSError()
    await row()
    assert [await cache.get_or_load("page", row, ttl=60), await cache.get("page")] == [1, None]


async def test_a_batch_asks_only_for_the_ids_that_have_no_old_value(cache):
    asked = []

    @cache.cached_many(0.001, over="ids", key="n:{ids}", stale_if_error=60)
    async def rows(ids: list[int]) -> dict[int, int]:
        asked.append(ids)
        if 1 in ids and len(asked) > 1:
            raise OSError
        return dict.fromkeys(ids, len(asked))

    await rows([1])
    await asyncio.sleep(0.005)
    assert [await rows([1]), await rows([1, 2])] == [{1: 1}, {1: 1, 2: 3}]
    assert asked == [[1], [1], [2]]


async def test_private_errors_do_not_make_callers_fail_one_by_one(cache, origin, cached_row):
    query, origin.error = origin.query, OSError()
    origin.query = lambda id: keep_private() or query(id)
    row = cached_row(cache, origin)
    origin.hold(9)
    calls = [asyncio.ensure_future(row()) for _ in range(6)]
    await until(lambda: total(cache, "coalesced") == 5)
    for together in (1, 1, 4):
        for gate in [await origin.held() for _ in range(together)]:
            gate.set()
    assert [*map(type, await outcomes(calls))] == [OSError] * 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"soft_timeout": 1}, "add stale_if_error"),
        ({"stale_on": OSError}, "add stale_if_error"),
        ({"stale_if_error": 1, "soft_timeout": -1}, "zero or more"),
        ({"stale_if_error": 1, "stale_on": [500]}, "exception classes"),
        ({"stale_if_error": 1, "stale_on": int}, "exception classes"),
        ({"stale_if_error": 1, "stale_on": asyncio.sleep}, "plain function"),
    ],
    ids=range(6),
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Cache().cached(60, **options)
