"""Locks in threads, and holds that outlive the task, thread or loop that took them."""

import asyncio
import gc
import threading
from contextlib import ExitStack, suppress
from contextvars import Context

import pytest
from asgiref.sync import async_to_sync

from asynccache import CacheUnavailable, LockLost, LockTimeout, Redlock
from tests.blocking.helpers import Origin, cached_row, is_free, own_engine, until
from tests.coordination.helpers import spy
from tests.support.servers import start_redis


def in_a_thread(call):
    thread = threading.Thread(target=call)
    thread.start()
    thread.join()


async def acquire_and_end(lock):
    assert await lock.acquire() is True


PASSING_OWNERS = {
    "async_to_sync": lambda lock: async_to_sync(lock.acquire)(),
    "asyncio.run": lambda lock: asyncio.run(lock.acquire()),
    "a task": lambda lock: asyncio.run(asyncio.wait_for(acquire_and_end(lock), 10)),
    "a thread": lambda lock: in_a_thread(lock.sync.acquire),
    "a job of a pool": lambda lock: Context().run(lock.sync.acquire),
}
each_passing_owner = pytest.mark.parametrize("take", PASSING_OWNERS.values(), ids=PASSING_OWNERS)


def test_acquire_returns_true(cache):
    lock = cache.sync.lock("a")
    assert lock.acquire() is True and lock.owned() and lock.locked() and lock.token
    lock.release()
    assert not lock.locked()


def test_a_lease_is_renewed_while_its_holder_blocks(cache):
    renewals = spy(own_engine(cache).waiting, "renew")
    with cache.lock("a", lease=0.9) as lock:
        until(lambda: len(renewals) >= 4)
        assert lock.sync.owned()


@pytest.mark.parametrize("terms", [{"lease": 0.4, "renew": False}, {"max_hold": 0.05}], ids=str)
def test_a_loss_frees_the_lock_and_raises_when_the_block_ends(cache, terms):
    with pytest.raises(LockLost), cache.lock("a", **terms) as lock:
        until(lambda: is_free(cache, "a"))
        assert not lock.sync.owned()


def test_the_next_job_of_a_pools_thread_is_not_the_holder(cache):
    """As with a FastAPI dependency that yields inside `with`."""
    lock = Context().run(cache.lock("a").__enter__)
    with pytest.raises(LockTimeout):
        Context().run(cache.lock("a", wait=0).__enter__)
    assert lock.token
    in_a_thread(lambda: lock.__exit__(None, None, None))
    assert is_free(cache, "a")


@each_passing_owner
@pytest.mark.parametrize("face", ["blocking", "async"])
def test_a_hold_whose_owner_ends_belongs_to_the_object(cache, take, face):
    take(lock := cache.lock("a"))
    for other in (cache.lock("a", wait=0), cache.lock("a", wait=0.01)):
        with pytest.raises(LockTimeout):
            other.sync.acquire()
        with pytest.raises(RuntimeError, match="does not hold"):
            other.sync.release()
    assert lock.token and lock.sync.owned() and async_to_sync(lock.owned)()
    lock.sync.release() if face == "blocking" else async_to_sync(lock.release)()
    assert is_free(cache, "a")
    with pytest.raises(RuntimeError, match="does not hold"):
        lock.sync.release()


def test_it_is_renewed_after_its_loop_has_ended(cache):
    renewals = spy(own_engine(cache).waiting, "renew")
    async_to_sync((lock := cache.lock("a", lease=0.9)).acquire)()
    until(lambda: len(renewals) >= 4)
    async_to_sync(lock.release)()


def test_max_hold_still_counts_and_the_loss_is_told(cache):
    asyncio.run((lock := cache.lock("a", max_hold=0.2)).acquire())
    until(lambda: is_free(cache, "a"))
    with suppress(LockLost), lock:  # A block is not held up by it.
        entered = True
    assert entered
    for call in (lock.sync.acquire, lock.sync.release):
        with pytest.raises(LockLost, match="max_hold"):
            call()


@each_passing_owner
def test_the_object_does_not_let_others_in(cache, take):
    take(lock := cache.lock("a", wait=0))
    with pytest.raises(LockTimeout):
        lock.sync.acquire()
    lock.sync.release()


@each_passing_owner
def test_an_object_that_is_dropped_frees_its_hold_with_a_warning(cache, take, caplog):
    take(cache.lock("a"))
    until(lambda: "Keep the object" in caplog.text or (gc.collect() and False))
    until(lambda: is_free(cache, "a"))


@pytest.mark.parametrize("error", [KeyError, asyncio.CancelledError])
async def test_a_task_that_fails_frees_its_hold(cache, error):
    lock = cache.lock("a", wait=10)

    async def fail():
        await lock.acquire()
        raise error

    await asyncio.gather(fail(), return_exceptions=True)
    assert not await lock.owned()
    async with lock:
        pass


def test_it_decorates_a_plain_function_and_the_sync_of_a_cached_one(cache):
    @cache.lock("order:{id}")
    def ship(id: int) -> bool:
        return cache.lock(f"order:{id}").sync.owned()

    @cache.lock("price:{id}")
    @cache.cached(60)
    async def price(id: int) -> bool:
        return await cache.lock(f"price:{id}").locked()

    assert ship(7) and price.sync(7) and price.sync.invalidate(7)
    with pytest.raises(TypeError, match="without the lock"):
        cache.lock("a")(lambda: asyncio.sleep(0))()


def test_redlock_blocks_too(threads):
    with ExitStack() as stack:
        redlock, count = Redlock([stack.enter_context(start_redis()).url for _ in range(3)]), [0]

        def add_one(_):
            with redlock.lock("a") as lock:
                before = count[0]
                assert lock.sync.owned()
                count[0] = before + 1

        list(threads.map(add_one, range(8)))
        assert count == [8]
        redlock.sync.close()


def test_a_lock_that_is_asked_for_while_the_cache_closes_is_refused(make_cache, threads):
    cache = make_cache(redis_timeout=30)
    origin, waiting = Origin(), own_engine(cache).waiting
    load, gate = origin.running(threads, cached_row(cache, origin))
    closing = threads.submit(cache.sync.close)
    until(lambda: waiting._closed)
    with pytest.raises(CacheUnavailable, match="closed"):
        cache.lock("a").sync.acquire()
    gate.set()
    assert [load.result(30), closing.result(30)] == [1, None]
