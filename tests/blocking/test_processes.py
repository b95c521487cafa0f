"""Blocking calls across `fork`, signals and every way for a process to end."""

import subprocess
import sys
import textwrap

import pytest

from tests.blocking.helpers import is_free

PREAMBLE = """
import asyncio, multiprocessing, os, signal, sys, threading, time, warnings

warnings.filterwarnings("ignore", ".*use of fork")

def connect(**options):
    from asynccache import Cache
    return Cache(sys.argv[1], namespace=sys.argv[2], **options)

def in_a_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(20)
    child.kill()
    assert child.exitcode == 0
"""


@pytest.fixture
def run(url, namespace):
    def run(program, *, at=url, stderr=""):
        source = PREAMBLE + textwrap.dedent(program)
        command = [sys.executable, "-W", "error", "-c", source, at, namespace]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        assert stderr in done.stderr if stderr else done.stderr == ""

    return run


def test_parent_and_children_all_work_while_threads_are_busy(run):
    program = """
        cache, stop = connect(local=True), threading.Event()

        @cache.cached(60, key="loader:{id}")
        def loader(id: int) -> int:
            return os.getpid()

        @cache.cached(60)
        async def awaited(id: int) -> int:
            return os.getpid()

        def use():
            pid = os.getpid()
            assert [loader(0), loader(pid), awaited.sync(pid)] == [parent, pid, pid]
            with cache.lock("a"):
                cache.sync.incr("n", ttl=60)

        def keep_busy():
            while not stop.is_set():
                cache.sync.get("absent")

        parent = os.getpid()
        use()
        threading.Thread(target=keep_busy).start()
        for _ in range(5):
            in_a_child(use)
        stop.set()
        use()
        assert cache.sync.get("n") == 7
    """
    run(program)


def test_a_child_has_no_part_in_its_parents_hold_or_load(run):
    program = """
        from asynccache import LockTimeout
        cache, parent = connect(), os.getpid()

        def loader():
            if child := os.fork():
                assert os.waitpid(child, 0)[1] == 0
                return "parent"
            try:
                cache.lock("a", wait=0).sync.acquire()
            except LockTimeout:
                return "child"

        with cache.lock("a") as lock:
            value = cache.sync.get_or_load("k", loader, ttl=60)
            assert value == ("parent" if os.getpid() == parent else "child")
            assert lock.sync.owned() == (os.getpid() == parent)
        assert value == "child" or cache.sync.get("k") == "parent"
    """
    run(program)


@pytest.mark.parametrize(
    "program",
    [
        "cache = connect(); cache.sync.get('k'); in_a_child(lambda: cache.invalidate_soon('k'))",
        "in_a_child(lambda: connect().invalidate_soon('k'))",
        """
        async def job():
            connect().invalidate_soon("k")
        asyncio.run(job())
        os._exit(0)
        """,
        """
        cache = connect()
        with cache.invalidating("k", again_after=99):
            pass
        cache.sync.set("k", 1, ttl=60)
        os._exit(0)
        """,
    ],
    ids=["preloaded", "imported after the fork", "on a loop", "scheduled"],
)
def test_no_invalidation_is_lost_at_a_hard_exit(run, cache, program):
    cache.sync.set("k", 1, ttl=60)
    run(program)
    assert cache.sync.get("k") is None


def test_a_hard_exit_says_when_invalidations_are_lost(run, own_server):
    own_server.freeze()
    program = "connect(redis_timeout=0.1).invalidate_soon('k'); os._exit(0)"
    run(program, at=own_server.url, stderr="invalidations undelivered")
    own_server.thaw()


@pytest.mark.parametrize("leave", ["sys.exit(0)", "os._exit(0)"])
def test_an_exit_frees_what_is_held(run, cache, leave):
    run(f"lock = connect().lock('a', lease=60); lock.sync.acquire(); {leave}")
    assert is_free(cache, "a")


def test_a_signal_ends_any_wait_and_leaves_nothing_held(run):
    """As a job's time limit does in RQ and Celery."""
    program = """
        cache, other = connect(load_lease=60, load_timeout=20), connect(load_lease=60)

        def time_is_up(*_):
            raise TimeoutError

        def interrupted(call, once):
            def interrupt():
                while not once():
                    time.sleep(0.002)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

            try:
                threading.Thread(target=interrupt).start()
                call()
            except TimeoutError as error:
                assert type(error) is TimeoutError
            else:
                raise AssertionError

        signal.signal(signal.SIGUSR1, time_is_up)
        with other.lock("a"):
            interrupted(cache.lock("a").sync.acquire, lambda: other.sync.held_locks()[0].waiters)
        with other.lock("a", wait=20):
            pass

        granted, left = threading.Event(), threading.Event()
        pause = lambda event: event.kind == "lock_acquired" and (granted.set(), left.wait())
        stop = cache.on_event(pause)
        interrupted(cache.lock("a").sync.acquire, granted.is_set)
        left.set()
        stop()
        with other.lock("a", wait=10):
            pass

        began, gate = threading.Event(), threading.Event()
        load = lambda at, loader: at.sync.get_or_load("k", loader, ttl=60)
        first = threading.Thread(target=load, args=[cache, lambda: began.set() or gate.wait()])
        first.start()
        began.wait()
        interrupted(lambda: load(cache, list), lambda: cache.stats()["get_or_load"].coalesced)
        cache.sync.invalidate("k")
        gate.set()
        first.join()
        assert [load(cache, lambda: 2), cache.status().running_loads] == [2, 0]
    """
    run(program)


@pytest.mark.parametrize("leave", ["sys.exit(0)", "os._exit(0)"])
def test_an_exit_does_not_free_the_lock_of_a_thread_that_runs_on(run, cache, leave):
    program = f"""
        cache, held = connect(), threading.Event()

        def work():
            with cache.lock("a", lease=60):
                held.set()
                time.sleep(60)

        threading.Thread(target=work, daemon=True).start()
        held.wait()
        {leave}
    """
    run(program)
    assert not is_free(cache, "a")


def test_another_thread_cannot_change_the_status_of_a_hard_exit(run):
    program = """
        cache, closing = connect(), threading.Event()
        cache.on_event(lambda event: event.kind == "lock_lost" and (closing.set(), time.sleep(1)))

        def leave():
            cache.lock("a").sync.acquire()
            os._exit(0)

        threading.Thread(target=leave, daemon=True).start()
        closing.wait()
        sys.exit(3)
    """
    run(program)


def test_a_finalizer_at_exit_does_not_hang(run):
    program = """
        from asynccache import CacheUnavailable

        class Service:
            def __init__(self):
                self.cache, self.errors = connect(), (CacheUnavailable, RuntimeError)
                self.cache.sync.get("k")
                self.block = self.holding(self.cache)
                next(self.block)

            @staticmethod
            def holding(cache):
                with cache.lock("a"):
                    yield

            def __del__(self, write=os.write):
                self.block.close()
                self.cache.sync.close()
                for call in self.cache.sync.invalidate, self.cache.invalidate_soon:
                    try:
                        call("k")
                    except self.errors:
                        write(2, b"refused.")

        service = Service()
    """
    run(program, stderr="refused.refused.")


def test_a_signal_handler_can_make_a_call_in_the_midst_of_another(run):
    program = """
        from asynccache._support.loop_thread import own
        cache = connect()
        cache.sync.get("k")
        signal.signal(signal.SIGUSR1, lambda *_: cache.sync.set("k", 1, ttl=60))

        def interrupted(*args, **kwargs):
            del own.loop.call_soon_threadsafe
            signal.raise_signal(signal.SIGUSR1)
            own.loop.call_soon_threadsafe(*args, **kwargs)

        own.loop.call_soon_threadsafe = interrupted
        cache.sync.get("other")
        assert cache.sync.get("k") == 1
    """
    run(program)


def test_a_child_of_a_worker_thread_does_not_wait_for_its_parents_loop(run):
    program = """
        import anyio
        cache = connect()

        @cache.cached(60)
        async def loader() -> int:
            return os.getpid()

        def endpoint():
            if not (child := os.fork()):
                signal.alarm(20)
                os._exit(loader.sync() != os.getpid())
            assert os.waitpid(child, 0)[1] == 0

        anyio.run(anyio.to_thread.run_sync, endpoint)
    """
    run(program)


def test_a_worker_thread_does_not_wait_for_a_loop_that_was_closed(run):
    program = """
        import anyio
        from asynccache import CacheError
        cache, loop, ended = connect(), asyncio.new_event_loop(), threading.Event()
        loop.set_exception_handler(lambda *_: None)

        async def loader():
            loop.stop()
            await asyncio.Event().wait()

        def endpoint():
            try:
                cache.sync.get_or_load("k", loader, ttl=60)
            except CacheError:
                ended.set()

        request = loop.create_task(anyio.to_thread.run_sync(endpoint))
        loop.run_forever()
        loop.close()
        os._exit(not ended.wait(20))
    """
    run(program)
