"""One cache across event loops, threads, `fork`, closing and the interpreter's exit."""

import asyncio
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import freezegun
import pytest

from asynccache import Cache, CacheUnavailable, LoadTimeout, Misconfigured
from tests.helpers import Origin, cached_row, delivered, outcomes, running, soon, until

PREAMBLE = """
import asyncio, os, sys, warnings
from asynccache import Cache

warnings.filterwarnings("ignore", ".*use of fork")
cache = Cache(sys.argv[1], namespace=sys.argv[2], local=sys.argv[3] == "True")

@cache.cached(60, key="loader:{id}")
async def loader(id: int) -> int:
    return os.getpid()
"""

each_store = pytest.mark.parametrize("store", ["memory", "redis"])


@pytest.fixture
def run(url, namespace):
    """Runs a program with a module-level cache, which must end cleanly and print nothing."""

    def run(program, *, at=url, local=False, stderr=""):
        source = PREAMBLE + textwrap.dedent(program)
        command = [sys.executable, "-W", "error", "-c", source, at, namespace, str(local)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=30)
        assert done.returncode == 0, done.stderr
        assert stderr in done.stderr if stderr else done.stderr == ""

    return run


@each_store
@pytest.mark.parametrize("local", [False, True])
def test_successive_loops_share_entries(url, namespace, store, local):
    cache = Cache(url if store == "redis" else "memory://", namespace=namespace, local=local)
    origin = Origin()
    row = cached_row(cache, origin)
    assert [asyncio.run(row()) for _ in range(3)] == [1, 1, 1]
    origin.version = 2
    assert asyncio.run(row.invalidate())
    assert [asyncio.run(row()), origin.loads] == [2, 2]


def test_loops_that_end_leave_no_connection_but_the_caches_own(own_server):
    cache, admin = Cache(own_server.url), own_server.client()
    row = cached_row(cache, Origin())
    for id in range(20):
        asyncio.run(row(id))
    asyncio.run(until(lambda: len(admin.client_list()) == 2))
    cache.sync.close()
    asyncio.run(until(lambda: len(admin.client_list()) == 1))


@each_store
def test_a_loop_that_ends_during_a_load_frees_its_lease_and_permit(url, namespace, store):
    at = url if store == "redis" else "memory://"
    cache, origin = Cache(at, namespace=namespace, load_lease=60, max_loads=1), Origin()
    row = cached_row(cache, origin)
    asyncio.run(running(origin, row()))
    assert asyncio.run(soon(row())) == 1


def test_an_invalidation_outlives_the_loop_that_began_it(url, namespace):
    cache = Cache(url, namespace=namespace)
    asyncio.run(cache.set("k", 1, ttl=60))

    async def view():
        task = asyncio.ensure_future(cache.invalidate("k"))
        await asyncio.sleep(0)
        return task

    asyncio.run(view())
    assert asyncio.run(cache.get("k")) is None
    asyncio.run(cache.aclose())
    assert asyncio.run(Cache(url, namespace=namespace).get("k")) is None


@each_store
def test_loops_in_several_threads_share_one_load(url, namespace, store):
    cache = Cache(url if store == "redis" else "memory://", namespace=namespace, local=True)
    loads, together = [], threading.Barrier(4)

    @cache.cached(60, key="double:{n}")
    async def double(n: int) -> int:
        loads.append(n)
        await asyncio.sleep(0.005)
        return 2 * n

    async def calls():
        together.wait(10)
        return await outcomes(double(n % 50) for n in range(200))

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: asyncio.run(calls()), range(4)))
    assert results == [[2 * (n % 50) for n in range(200)]] * 4
    assert sorted(loads) == list(range(50))


@pytest.mark.parametrize("local", [False, True])
def test_parent_and_child_both_work_after_fork(run, local):
    program = """
        async def use():
            mine = range(os.getpid() * 100, os.getpid() * 100 + 50)
            assert await asyncio.gather(*map(loader, mine)) == [os.getpid()] * 50
            assert await loader(0) == parent
            await asyncio.to_thread(cache.invalidate_sync, "other")
            assert cache.status().redis == "up"

        parent = os.getpid()
        runner = asyncio.Runner()
        runner.run(use())
        if child := os.fork():
            runner.run(use())
            assert os.waitpid(child, 0)[1] == 0
            runner.run(use())
            runner.close()
        else:
            asyncio.run(use())
            sys.exit()  # It finalizes what it can, which must not include the parent's sockets.
    """
    run(program, local=local)


def test_a_child_forked_during_a_load_has_no_part_in_it(run):
    program = """
        cache.configure(sys.argv[1], max_loads=1, load_timeout=10)

        async def forks():
            if child := os.fork():
                return (await asyncio.to_thread(os.waitpid, child, 0))[1]
            os._exit(asyncio.run(loader(1)) != os.getpid())

        assert asyncio.run(cache.get_or_load("k", forks, ttl=60)) == 0
    """
    run(program)


async def test_queued_invalidations_are_delivered_before_exit(run, cache):
    await cache.set("k", 1, ttl=60)
    run("cache.invalidate_soon('k')")
    assert await cache.get("k") is None


def test_exit_says_when_invalidations_are_lost(run, own_server):
    own_server.kill()
    run("cache.invalidate_soon('k')", at=own_server.url, stderr="invalidations undelivered")


async def test_aclose_lets_a_running_load_store_and_the_cache_works_afterwards(make_cache):
    cache, origin = make_cache(redis_timeout=10), Origin()
    row = cached_row(cache, origin)
    call, gate = await running(origin, row())
    closing = asyncio.ensure_future(cache.aclose())
    await asyncio.sleep(0)
    gate.set()
    await closing
    assert [await call, await row(), origin.loads] == [1, 1, 1]


async def test_aclose_ends_a_load_that_takes_too_long(make_cache):
    cache, origin = make_cache(redis_timeout=0.3, load_lease=60), Origin()
    row = cached_row(cache, origin)
    call, _ = await running(origin, row())
    await cache.aclose()
    with pytest.raises(CacheUnavailable, match="closed"):
        await call
    assert await soon(row()) == 1


async def test_aclose_ends_the_thread_and_every_task(url, namespace):
    tasks, threads = asyncio.all_tasks(), set(threading.enumerate())
    async with Cache(url, namespace=namespace, local=True) as cache:
        await cached_row(cache, Origin())()
        cache.invalidate_soon("k")
    assert asyncio.all_tasks() == tasks
    assert "asynccache" not in [thread.name for thread in set(threading.enumerate()) - threads]


async def test_a_cache_without_a_url_raises_until_it_is_configured(url, namespace):
    cache, origin = Cache(namespace=namespace), Origin()
    row = cached_row(cache, origin)
    with pytest.raises(Misconfigured, match="no URL"):
        await row()
    cache.configure("memory://")
    assert await row() == 1
    origin.version = 2
    cache.configure(url)
    assert await row() == 2
    await cache.aclose()


@pytest.mark.parametrize(
    "program",
    [
        "(lambda: Cache(sys.argv[1], namespace=sys.argv[2]).invalidate_soon('k'))()",
        "cache.invalidate_soon('k'); cache.configure('memory://')",
        """
        async def main():
            async with Cache(sys.argv[1], namespace=sys.argv[2]).invalidating("k", again_after=99):
                pass
            await cache.set("k", 1, ttl=60)
        asyncio.run(main())
        """,
        """
        warnings.simplefilter("ignore")
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda *_: None)
        task = loop.create_task(cache.invalidate("k"))
        loop.call_soon(loop.stop)
        loop.run_forever()
        """,
    ],
    ids=["collected", "reconfigured", "scheduled", "on a loop that was stopped"],
)
async def test_no_invalidation_is_lost_at_exit(run, cache, program):
    await cache.set("k", 1, ttl=60)
    run(program)
    assert await cache.get("k") is None


async def test_after_configure_a_queued_invalidation_still_hides_its_entry(own_server, make_cache):
    cache, admin = make_cache(own_server.url, redis_timeout=10), own_server.client()
    await cache.set("k", 1, ttl=60)
    admin.client_pause(10_000, all=False)  # Scripts wait, and reads pass.
    cache.invalidate_soon("k")
    cache.configure(own_server.url, load_timeout=5)
    assert await cache.get("k") is None
    admin.client_unpause()


async def test_a_new_password_delivers_what_the_old_one_could_not(own_server, make_cache, caplog):
    admin = own_server.client()
    admin.acl_setuser("app", True, passwords="+old", commands=["+@all"], keys=["*"], channels=["*"])
    cache = make_cache(own_server.url.replace("//", "//app:old@"))
    await cache.set("session", 1, ttl=60, durable=True)
    admin.execute_command("ACL", "SETUSER", "app", "resetpass", ">new")
    with pytest.raises(Misconfigured):
        await asyncio.to_thread(cache.invalidate_sync, "session")
    cache.configure(own_server.url.replace("//", "//app:new@"))
    await delivered(cache)
    assert await cache.get("session") is None
    caplog.clear()


async def test_configure_lets_a_running_load_finish(make_cache):
    cache, origin = make_cache(redis_timeout=0.05), Origin()
    cache.configure("memory://")
    call, gate = await running(origin, cached_row(cache, origin)())
    engine = cache._lifetime.engine()
    cache.configure("memory://")
    await asyncio.sleep(0.15)
    gate.set()
    assert await call == 1
    await until(lambda: engine.loop not in engine.writer._invalidator.sites)


async def test_a_nested_call_during_aclose_leaves_no_connection(own_server):
    cache, origin, admin = Cache(own_server.url, redis_timeout=10), Origin(), own_server.client()

    async def outer():
        await origin.query()
        return await cached_row(cache, origin)()

    call, gate = await running(origin, cache.get_or_load("outer", outer, ttl=60, detach=True))
    closing = asyncio.ensure_future(cache.aclose())
    await asyncio.sleep(0)
    gate.set()
    assert await outcomes([call, closing]) == [1, None]
    await until(lambda: len(admin.client_list()) == 1)


@pytest.mark.parametrize("ending", ["closed", "left in a thread"])
@pytest.mark.parametrize("detach", [True, False])
def test_a_loop_that_ends_untidily_gives_back_what_it_held(run, own_server, ending, detach):
    program = f"""
        import redis, threading, time
        warnings.simplefilter("ignore")
        sys.unraisablehook = lambda _: None
        cache.configure(sys.argv[1], max_loads=1, load_lease=60, load_timeout=10)

        def leave_a_load_running():
            loop, started = asyncio.new_event_loop(), asyncio.Event()
            loop.set_exception_handler(lambda *_: None)
            hang = lambda: started.set() or asyncio.Event().wait()
            loop.create_task(cache.get_or_load("k", hang, ttl=60, detach={detach}))
            loop.run_until_complete(started.wait())
            if {ending == "closed"}:
                loop.close()

        thread = threading.Thread(target=leave_a_load_running)
        thread.start()
        thread.join()

        async def main():
            async with cache:
                return await cache.get_or_load("k", lambda: asyncio.sleep(0, 1), ttl=60)

        assert (asyncio.run(main()), cache.status().running_loads) == (1, 0)
        admin = redis.Redis.from_url(sys.argv[1])
        while len(admin.client_list()) > 1:
            time.sleep(0.01)
    """
    run(program, at=own_server.url)


@pytest.mark.parametrize("steps", range(1, 12))
async def test_cancelling_every_task_leaves_nothing_held(make_cache, steps):
    cache, origin = make_cache(load_lease=60, max_loads=1), Origin()
    row = cached_row(cache, origin)
    await row(0)
    call = asyncio.ensure_future(row())
    for _ in range(steps):
        await asyncio.sleep(0)
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        task.cancel()
    await asyncio.wait([call])
    assert await soon(row()) == 1


@pytest.mark.parametrize("real_asyncio", [True, False])
async def test_a_frozen_clock_has_no_lasting_effect(proxy, make_cache, real_asyncio):
    cache, origin = make_cache(proxy.url, redis_timeout=0.3), Origin()
    row = cached_row(cache, origin, ttl=0.05, stale_if_error=60)
    with freezegun.freeze_time("2020-01-01", real_asyncio=real_asyncio):
        await row(0)
        await asyncio.to_thread(cache.invalidate_sync, "starts the background thread")
    await row()
    origin.version = 2
    await asyncio.sleep(0.06)
    assert (await row(), await cache.set("k", 1, ttl=60)) == (2, True)
    await asyncio.to_thread(cache.invalidate_sync, "k")
    origin.hold()
    with pytest.raises(LoadTimeout):
        await soon(cached_row(cache, origin, load_timeout=0.05)(2))
    proxy.swallow()
    assert await soon(cache.get("k")) is None
    proxy.heal()
