"""When a caller stops waiting for other processes, and loads by itself."""

import asyncio

import pytest

from asynccache._store.protocols import Message
from tests.helpers import Origin, cached_row, running, sleeping, soon, until


@pytest.mark.parametrize(("holders", "own_loads"), [(2, 0), (3, 1)])
async def test_only_holders_that_bring_nothing_end_its_wait(make_cache, holders, own_loads):
    here, there = make_cache(load_lease=60), make_cache(load_lease=60)
    ours, theirs = Origin(), Origin()
    missed, go_on = asyncio.Event(), asyncio.Event()

    async def between_read_and_claim(id):
        missed.set()
        return await go_on.wait()

    waiter = asyncio.create_task(cached_row(here, ours, exists=between_read_and_claim)())
    await missed.wait()
    await there.set("row:1", "an entry that appears, and is of no use", ttl=60)
    row, loads = cached_row(there, theirs), []
    table = here._lifetime.engine().table
    for _ in range(holders):
        loads.append(await running(theirs, row.refresh()))  # Each takes the lease from the last.
        go_on.set()
        table.on_subscription(table.subscribed)
        await asyncio.sleep(0)
        asleep = asyncio.create_task(sleeping(here))
        await until(lambda: asleep.done() or waiter.done())  # noqa: B023
        asleep.cancel()

    for load, gate in reversed(loads):
        gate.set()
        await load
    assert await soon(waiter) == 1
    assert ours.loads == own_loads


async def test_a_batch_waits_for_any_number_of_slow_loads(make_cache):
    here, there, origin = make_cache(load_lease=60), make_cache(load_lease=60), Origin()
    slow = [await running(origin, cached_row(there, origin)(id)) for id in range(4)]

    @here.cached_many(60, over="ids", key="row:{ids}", tags=["rows"])
    async def rows(ids: list[int]) -> dict[int, int]:
        return dict.fromkeys(ids, -1)

    call = asyncio.create_task(rows(range(4)))
    table = here._lifetime.engine().table
    for last in range(5):
        asleep = asyncio.create_task(sleeping(here))
        await asyncio.wait([asleep, call], return_when=asyncio.FIRST_COMPLETED)
        asleep.cancel()
        for id in range(last + 1, last + 5):  # It looks again, each time in another order.
            table.on_message(Message.RELEASED, b"v:{row:%d}" % (id % 4))
    for load, gate in slow:
        gate.set()
        await load
    assert await soon(call) == dict.fromkeys(range(4), 1)
