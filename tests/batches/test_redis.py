"""Batches across processes, and while Redis fails."""

import asyncio
import random

import pytest

from asynccache import Cache, Overloaded
from tests.batches.helpers import cached_rows
from tests.batches.processes import together
from tests.helpers import cached_row, delivered, outcomes, running, sleeping, soon, state, until


async def ask_for_overlapping_batches(url, namespace, index):
    chance, loaded = random.Random(index), []
    async with Cache(url, namespace=namespace, load_lease=60, redis_timeout=10) as cache:

        @cache.cached_many(600, over="ids", key="row:{ids}", detach=bool(index % 2))
        async def rows(ids: list[int]) -> dict[int, int]:
            loaded.extend(ids)
            await asyncio.sleep(chance.random() * 0.05)
            return {id: -id for id in ids}

        async def ask(ids):
            assert await rows(ids) == {id: -id for id in ids}

        for start in range(0, 1800, 600):
            ids = range(start, start + 600)
            await asyncio.gather(*(ask(chance.sample(ids, size)) for size in (600, 300, 30, 3)))
    return loaded


def test_each_id_is_loaded_once_across_processes(url, namespace):
    loaded = together(3, ask_for_overlapping_batches, url, namespace)
    assert sorted(id for ids in loaded for id in ids) == list(range(1800))


async def test_a_batch_takes_over_from_a_holder_that_is_cut_off(proxy, make_cache, origin):
    holder, cache = make_cache(proxy.url, load_lease=0.5, redis_timeout=0.5), make_cache()
    old, gate = await running(origin, cached_rows(holder, origin)([1, 2]))
    origin.version = 2
    heir = asyncio.ensure_future(cached_rows(cache, origin)([1, 2]))
    await sleeping(cache)
    proxy.swallow()
    assert await soon(heir) == {1: 2, 2: 2}
    proxy.heal()
    gate.set()
    await old
    assert await cached_rows(cache, origin)([1, 2]) == {1: 2, 2: 2}


async def test_leases_are_renewed_while_the_loader_runs(make_cache, origin, raw, namespace):
    rows = cached_rows(make_cache(load_lease=1.5), origin)
    call, gate = await running(origin, rows([1, 2]))
    raw.pexpire(lease := f"{namespace}:l:{{row:2}}", 100_000)
    await until(lambda: 0 < raw.pttl(lease) <= 1500)
    gate.set()
    assert await call == await rows([1, 2])
    assert origin.loads == 1


async def test_in_an_outage_a_batch_is_one_load_under_the_cap(make_cache, origin, tmp_path):
    cache = make_cache(f"unix://{tmp_path}/absent", outage_loads=1)
    rows, ids = cached_rows(cache, origin), list(range(300))
    first, gate = await running(origin, rows(ids))
    second = asyncio.ensure_future(rows([300]))
    await until(lambda: cache.status().queued_loads == 1)
    gate.set()
    assert await outcomes([first, second]) == [dict.fromkeys(ids, 1), {300: 1}]
    assert origin.asked == [ids, [300]]


async def test_with_no_outage_loads_the_origin_sees_nothing(make_cache, origin, tmp_path):
    cache = make_cache(f"unix://{tmp_path}/absent", outage_loads=0)
    assert await cached_rows(cache, origin, fallback=lambda ids: {1: 0})([1, 2]) == {1: 0}
    with pytest.raises(Overloaded):
        await cached_rows(cache, origin)([1, 2])
    assert not origin.loads


async def test_batches_that_were_admitted_before_an_outage_heed_its_cap(proxy, make_cache, origin):
    cache, go = make_cache(proxy.url, outage_loads=1, redis_timeout=10), asyncio.Barrier(4)

    async def exists(ids):
        await go.wait()
        return [True] * len(ids)

    rows = cached_rows(cache, origin, exists=exists)
    origin.hold()
    calls = [asyncio.ensure_future(rows([id, id + 10])) for id in range(3)]
    await until(lambda: go.n_waiting == 3)
    proxy.hold()
    await go.wait()
    await until(lambda: cache.status().running_loads == 3)
    await proxy.until_held(b"row:12")
    proxy.cut()
    gate = await origin.held()
    await until(lambda: cache.status().queued_loads == 2)
    assert origin.loads == 1
    proxy.heal()
    gate.set()
    assert await outcomes(calls) == [{id: 1, id + 10: 1} for id in range(3)]


async def test_a_batch_answers_when_redis_dies_under_its_loader(own_server, make_cache, origin):
    cache = make_cache(own_server.url)
    rows = cached_rows(cache, origin)
    call, gate = await running(origin, rows([1, 2]))
    own_server.kill()
    gate.set()
    assert await soon(call) == {1: 1, 2: 1}
    own_server.restart()
    await state(cache, "up")
    assert await rows([1, 2]) == await rows([1, 2])
    assert origin.loads == 2


async def test_invalidating_in_an_outage_is_queued(proxy, make_cache, origin):
    cache, other = make_cache(proxy.url, redis_timeout=0.3), cached_rows(make_cache(), origin)
    await other([1, 2])
    proxy.swallow()
    async with cache.invalidating("row:1"):
        origin.version = 2
    assert cache.status().queued_invalidations == 1
    assert await cached_rows(cache, origin)([1]) == {1: 2}
    proxy.heal()
    await delivered(cache)
    assert await other([1, 2]) == {1: 2, 2: 1}


async def test_a_small_batch_is_read_with_one_command(own_server, make_cache, origin):
    rows, raw = cached_rows(make_cache(own_server.url), origin), own_server.client()
    await rows(range(100))
    raw.config_resetstat()
    await rows(range(100))
    stats = raw.info("commandstats")
    assert stats["cmdstat_mget"]["calls"] == 1
    assert not any("eval" in name for name in stats)


async def test_a_large_batch_takes_few_scripts_and_no_task_for_each_id(
    own_server, make_cache, origin
):
    rows, raw = cached_rows(make_cache(own_server.url), origin), own_server.client()
    call, gate = await running(origin, rows(range(20_000)))
    assert len(asyncio.all_tasks()) < 10
    gate.set()
    assert await call == await rows(range(20_000))
    assert origin.loads == 1
    assert raw.info("commandstats")["cmdstat_evalsha"]["calls"] < 1000


async def test_the_misses_of_one_turn_share_their_scripts(own_server, make_cache, origin):
    row, raw = cached_row(make_cache(own_server.url), origin), own_server.client()
    await row(-1)
    raw.config_resetstat()
    assert await outcomes(map(row, range(100))) == [1] * 100
    assert raw.info("commandstats")["cmdstat_evalsha"]["calls"] == 4
