"""Plain functions, and `.sync`: what is particular to a caller that blocks."""

import asyncio
import gc
import inspect
import pickle
import threading
import time
from contextvars import ContextVar

import anyio
import httpx
import pytest
from fastapi import FastAPI, Response

from asynccache import (
    BloomFilter,
    Cache,
    CachedFunction,
    LoadTimeout,
    Lock,
    Misconfigured,
    RateLimiter,
    SyncCachedBatch,
    SyncCachedFunction,
    UnstableKey,
    depends_on,
    testing,
)
from asynccache._support.loop_thread import own
from tests.blocking.helpers import Origin, cached_row, own_engine, until, waits_for_a_lease
from tests.coordination.helpers import spy
from tests.helpers import total

module_cache = Cache("memory://")


@module_cache.cached(60)
async def doubled(n: int) -> int:
    return 2 * n


class Shop:
    @module_cache.cached(60, ignore=["self"])
    async def price(self, id: int) -> int:
        return id

    @module_cache.cached(60, ignore=["self"])
    def stock(self, id: int) -> list[int]:
        return [id, time.monotonic_ns()]


@pytest.fixture
def origin():
    return Origin()


def test_a_plain_function_and_its_helpers_block(cache, origin):
    row = cached_row(cache, origin)
    assert [row(), row(), origin.threads] == [1, 1, [threading.current_thread()]]
    origin.version = 2
    assert [row.uncached(), row(), row.invalidate(1), row()] == [2, 1, True, 2]
    assert [row.set(7, 1), row(), row.refresh(), row(), row.key(1)] == [True, 7, 2, 2, "row:1"]
    origin.version = 3
    assert [row.invalidate_all(), row()] == [True, 3]
    assert isinstance(row, SyncCachedFunction) and not isinstance(row, CachedFunction)


def test_a_plain_batch_loads_only_what_is_missing(cache):
    asked = []

    @cache.cached_many(60, over="ids", key="square:{ids}")
    def squares(ids: list[int]) -> dict[int, int]:
        asked.append(len(ids))
        return {id: id * id for id in ids if id}

    assert squares([0, 1, 2]) == {1: 1, 2: 4}
    assert squares(list(range(3000))) == {id: id * id for id in range(1, 3000)}
    assert squares.invalidate([2]) and squares([1, 2]) == {1: 1, 2: 4}
    assert asked == [3, 2997, 1] and isinstance(squares, SyncCachedBatch)


def test_methods_know_their_instance():
    shop = Shop()
    assert (before := shop.stock(1)) == shop.stock(1)
    assert shop.stock.invalidate(1) and shop.stock(1) != before
    assert [shop.price.sync(1), shop.price.sync.set(5, 1), Shop.price.sync(shop, 1)] == [1, True, 5]
    assert [shop.price.sync.refresh(1), pickle.loads(pickle.dumps(shop.price.sync))(1)] == [1, 1]


def test_sync_passes_for_a_plain_function_that_a_queue_can_name():
    assert not inspect.iscoroutinefunction(inspect.unwrap(doubled.sync))
    assert inspect.signature(doubled.sync) == inspect.signature(doubled)
    for function in (doubled.sync, doubled.sync.refresh):
        assert pickle.loads(pickle.dumps(function)) is function and function(2) == 4
    assert isinstance(doubled.sync, SyncCachedFunction)


def test_every_async_method_has_a_blocking_one_with_its_signature(cache):
    limiter, bloom = cache.rate_limiter("a", rate=1, per=1), cache.bloom("a", capacity=9)
    parts = {Cache: cache, Lock: cache.lock("a"), RateLimiter: limiter, BloomFilter: bloom}
    for kind, part in parts.items():
        for name, _ in inspect.getmembers(kind, inspect.iscoroutinefunction):
            if name[0] != "_" and name != "aclose":
                ours, theirs = (inspect.signature(getattr(it, name)) for it in (part.sync, part))
                assert ours.parameters == theirs.parameters, name


def test_both_faces_share_entries_and_dependencies(cache, origin):
    row = cached_row(cache, origin)

    @cache.cached(60, key="row:{id}", shares=row)
    async def awaited(id: int = 1) -> int:
        return origin.query()

    @cache.cached(60)
    def page() -> list[int]:
        depends_on("layout")
        return [awaited.sync(), asyncio.run(awaited(2))]

    assert [row(), asyncio.run(awaited()), page(), origin.loads] == [1, 1, [1, 1], 2]
    origin.version = 2
    assert row.invalidate(2) and page() == [1, 2]
    assert asyncio.run(awaited.invalidate(1)) and page() == [2, 2]
    before = total(cache, "loads")
    assert cache.sync.invalidate_tags("layout") and page() == [2, 2]
    assert total(cache, "loads") == before + 1


def test_all_of_the_users_code_runs_in_the_callers_thread(cache):
    seen = {}

    def noting(name, result):
        seen.setdefault(name, set()).add(threading.current_thread())
        return result

    class Codec:
        encode = staticmethod(lambda value: noting("encode", pickle.dumps(value)))
        decode = staticmethod(lambda data: noting("decode", pickle.loads(data)))

    @cache.cached(
        lambda value: noting("ttl", 60),
        codec=Codec(),
        vary={"tenant": lambda: noting("vary", 1)},
        exists=lambda: noting("exists", True),
    )
    def row():
        return noting("loader", 1)

    cache.on_event(lambda event: noting("events", None))
    assert [row(), row(), row.set(2), row()] == [1, 1, True, 2]
    assert cache.sync.set("k", 1, ttl=60, codec=Codec()) and cache.sync.get("k", codec=Codec())
    names = "encode", "decode", "ttl", "vary", "exists", "loader", "events"
    assert seen == {name: {threading.current_thread()} for name in names}


def test_a_hit_is_one_hand_over_and_a_local_hit_none(make_cache, origin, monkeypatch):
    remote, local = make_cache(), make_cache(local=True)
    far, near = cached_row(remote, origin), cached_row(local, origin)
    far()
    posts = []
    monkeypatch.setattr(own, "post", lambda work, post=own.post: [posts.append(work), post(work)])
    assert [far(), len(posts)] == [1, 1]

    def is_local():
        posts.clear()
        before = total(local, "local_hits")
        return near() == 1 and total(local, "local_hits") > before

    until(is_local)
    assert not posts


def test_a_lease_is_renewed_while_the_loader_blocks(make_cache, origin, threads):
    cache, other = make_cache(load_lease=0.9), make_cache()
    renewals = spy(own_engine(cache).store.leases, "renew")
    first, gate = origin.running(threads, cached_row(cache, origin))
    second = threads.submit(cached_row(other, origin))
    until(lambda: len(renewals) >= 4 and waits_for_a_lease(other))
    gate.set()
    assert [first.result(10), second.result(10), origin.loads] == [1, 1, 1]


def test_load_timeout_ends_a_wait_but_not_a_plain_loader(cache, origin, threads):
    row = cached_row(cache, origin, load_timeout=0.3)
    cache.sync.get("connect")
    runner, gate = origin.running(threads, row)
    with pytest.raises(LoadTimeout):
        row()
    assert not runner.done()
    gate.set()
    assert runner.result(10) == 1
    until(lambda: cache.sync.get("row:1", type=int) == 1)


def test_a_detached_loader_has_a_thread_so_its_caller_can_leave(cache, origin, threads):
    row = cached_row(cache, origin, load_timeout=0.3, detach=True, fallback=lambda id: -1)
    cache.sync.get("connect")
    call, gate = origin.running(threads, row)
    assert call.result(10) == -1
    gate.set()
    until(lambda: cache.sync.get("row:1", type=int) == 1)


@pytest.mark.parametrize(("detach", "first"), [(None, 2), (True, 1)])
def test_one_caller_refreshes_while_the_others_get_the_old_value(
    cache, origin, threads, detach, first
):
    cached_row(cache, origin, ttl=0.001, stale_for=60)()
    time.sleep(0.005)
    origin.version, row = 2, cached_row(cache, origin, stale_for=60, detach=detach)
    refreshing, gate = origin.running(threads, row)
    assert [row(), row()] == [1, 1]
    gate.set()
    assert refreshing.result(10) == first
    until(lambda: row() == 2)
    assert origin.loads == 2


@pytest.mark.parametrize("error", [StopIteration(7), KeyboardInterrupt(), SystemExit(3)], ids=repr)
def test_an_error_passes_as_it_is_and_frees_the_key(make_cache, error):
    cache = make_cache(load_lease=60, load_timeout=10)

    def fail():
        raise error

    with pytest.raises(type(error)) as raised:
        cache.sync.get_or_load("k", fail, ttl=60)
    assert raised.value is error
    assert cache.sync.get_or_load("k", lambda: 1, ttl=60) == 1


def test_recursion_works_at_any_cap_and_leaves_nothing_when_too_deep(make_cache):
    @make_cache("memory://", max_loads=1).cached(60)
    def depth(n: int) -> int:
        return depth(n - 1) + 1 if n else 0

    with pytest.raises(RecursionError):
        depth(10_000)
    assert depth(50) == 50


def test_threads_answer_under_the_cap_in_an_outage(make_cache, own_server, threads):
    cache, running, peak = make_cache(own_server.url, outage_loads=2), set(), []

    @cache.cached(60)
    def square(n: int) -> int:
        running.add(n)
        peak.append(len(running))
        time.sleep(0.002)
        running.remove(n)
        return n * n

    own_server.kill()
    assert square(100) == 10_000 and not cache.sync.invalidate("k")
    assert list(threads.map(square, range(64))) == [n * n for n in range(64)]
    assert max(peak) <= 2
    own_server.restart()
    until(lambda: not cache.status().queued_invalidations)


def test_a_plain_function_that_gives_a_coroutine_is_refused(cache):
    with pytest.raises(TypeError, match="plain `def`, but returned a coroutine"):
        cache.cached(60)(lambda: asyncio.sleep(0))()


def test_async_loaders_keep_one_loop_and_see_the_callers_context(cache, threads):
    tenant, loops = ContextVar("tenant"), set()

    @cache.cached(60)
    async def name(id: int) -> str:
        loops.add(asyncio.get_running_loop())
        return f"{tenant.get()}:{id}"

    def call(id):
        tenant.set("acme")
        return name.sync(id)

    assert list(threads.map(call, range(8))) == [f"acme:{id}" for id in range(8)]
    assert len(loops) == 1 and own.loop not in loops


async def test_in_a_worker_of_the_application_an_async_loader_runs_on_its_loop(cache):
    async def loader():
        return id(asyncio.get_running_loop())

    ran_on = await anyio.to_thread.run_sync(lambda: cache.sync.get_or_load("k", loader, ttl=60))
    assert ran_on == await loader()


def test_the_faces_nest_to_any_depth(cache):
    @cache.cached(60)
    async def even(n: int) -> bool:
        return odd(n - 1) if n else True

    @cache.cached(60)
    def odd(n: int) -> bool:
        return even.sync(n - 1) if n else False

    assert even.sync(8) and not odd(6)


def test_a_blocking_call_in_the_caches_own_thread_raises(cache):
    with pytest.raises(RuntimeError, match="own thread"):
        own.call(cache.sync.get, "k")


def test_invalidating_works_with_with_and_as_a_decorator(cache, origin):
    row = cached_row(cache, origin)

    @cache.invalidating("row:1")
    def write():
        origin.version += 1

    assert [row(), write(), row(), write(), row()] == [1, None, 2, None, 3]
    with pytest.raises(KeyError), cache.invalidating("row:1"):
        origin.version = 4
        raise KeyError
    assert row() == 4
    with pytest.raises(Misconfigured, match="no URL"), Cache().invalidating("k"):
        pytest.fail("the write would have been made")


def test_a_filter_reads_a_plain_source_in_the_callers_thread(cache):
    def ids():
        assert threading.current_thread() is threading.main_thread()
        yield from range(2000)

    bloom = cache.bloom("ids", capacity=2000, error_rate=1e-9, source=ids)
    bloom.sync.rebuild()

    @cache.cached(60, exists=bloom.might_contain)
    def row(id: int) -> int | None:
        return id

    assert [row(1999), row(-1), bloom.sync.add(-1), row(-1)] == [1999, None, None, -1]


def test_close_ends_the_connections_and_the_cache_works_afterwards(own_server):
    cache, admin = Cache(own_server.url, local=True), own_server.client()
    for _ in range(2):
        with cache.sync as sync:
            assert sync.set("k", 1, ttl=60) and sync.get("k") == 1
        until(lambda: len(admin.client_list()) == 1)


def test_a_sandbox_controls_blocking_calls(origin):
    cache = Cache()
    row = cached_row(cache, origin, stale_for=60, detach=True)
    with testing.sandbox(cache) as sandbox:
        assert row() == 1
        origin.version = 2
        sandbox.advance(61)
        assert row() == 1
        sandbox.sync.settle()
        assert row() == 2
        origin.version = 3
        with sandbox.outage():
            assert [row(), cache.sync.invalidate("row:1")] == [3, False]
        assert [row(), row(), origin.loads] == [3, 3, 4]
    with pytest.raises(Misconfigured):
        cache.sync.get("k")


def test_a_closure_over_a_plain_views_request_is_refused(cache):
    def view(request):
        @cache.cached(60)
        def profile():
            return request["user"]

        return profile()

    assert view({"user": "ann"}) == "ann"
    gc.collect()
    with pytest.raises(UnstableKey, match="cannot tell them apart"):
        view({"user": "bob"})


def test_a_cache_that_is_collected_closes_its_connection(own_server):
    admin = own_server.client()
    assert Cache(own_server.url).sync.set("k", 1, ttl=60)
    gc.collect()
    until(lambda: len(admin.client_list()) == 1)


def test_no_thread_loses_anothers_counts(make_cache, threads):
    sync = (cache := make_cache("memory://", local=True)).sync
    sync.set("k", 1, ttl=60)
    list(threads.map(lambda _: [sync.get("k") for _ in range(10_000)], range(8)))
    assert total(cache, "hits") + total(cache, "local_hits") == 80_000


def test_a_def_endpoint_is_cached(cache, origin):
    app = FastAPI()

    @app.get("/rows/{id}")
    @cache.cached(60, ignore=["response"])
    def row(id: int, response: Response) -> int:
        response.headers["x-version"] = str(version := origin.query())
        return version

    async def get_twice():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return [await client.get("http://shop/rows/1") for _ in range(2)]

    answers = [(it.json(), it.headers["x-version"]) for it in asyncio.run(get_twice())]
    assert answers == [(1, "1")] * 2 and origin.loads == 1


def test_invalidating_refuses_a_function_whose_write_would_come_after_it(make_cache):
    invalidating = make_cache().invalidating("k")
    with pytest.raises(TypeError, match="generator"):
        invalidating(lambda: (yield))
    with pytest.raises(TypeError, match="async def"):
        invalidating(lambda: asyncio.sleep(0))()


def test_invalidating_outlasts_an_interruption_as_it_ends(make_cache):
    cache, other = make_cache(), make_cache()
    other.sync.set("k", 1, ttl=60)

    def time_is_up(event):
        if event.kind == "invalidate":
            raise KeyboardInterrupt

    cache.on_event(time_is_up)
    with pytest.raises(KeyboardInterrupt), cache.invalidating("k"):
        pass
    until(lambda: other.sync.get("k") is None)
