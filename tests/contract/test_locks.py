"""Locks: who holds one, who is next, and what happens when it is lost or its task cancelled."""

import asyncio
import inspect
import time
from dataclasses import dataclass

import pytest

from asynccache import LockLost, LockTimeout, UnstableKey
from tests.coordination.helpers import (
    Holder,
    both_cancellations,
    forever,
    holding,
    leave_dead_waiters,
    listening,
    locks_of,
    queued,
    remove,
    spy,
)
from tests.helpers import elsewhere, kinds, record, settled, soon, until


async def take(lock):
    async with lock:
        return lock.token


def in_another_task(call):
    return asyncio.ensure_future(call)


# Holding


async def test_one_holder_at_a_time_each_with_a_greater_token(cache):
    lock, inside, tokens = cache.lock("a"), 0, []

    async def work():
        nonlocal inside
        for _ in range(3):
            async with lock:
                inside += 1
                tokens.append(lock.token)
                await asyncio.sleep(0)
                assert inside == 1
                inside -= 1

    await soon(asyncio.gather(*(work() for _ in range(20))))
    assert len(tokens) == 60 and tokens == sorted(set(tokens))


async def test_names_are_text_and_do_not_collide(cache):
    names = ["a", "a}", "a\\)", "{a}", "a\n", "ä '\" *", "x" * 300, "x" * 301]
    holders = [await holding(cache.lock(name, wait=0)) for name in names]
    waiters = [Holder(cache.lock(name)) for name in names]
    for holder in holders + waiters:
        await holder.finish()


@pytest.mark.parametrize("wait", [0, 0.05])
async def test_a_waiter_that_times_out_leaves_the_queue(cache, wait):
    holder = await holding(cache.lock("a"))
    with pytest.raises(LockTimeout, match="wait"):
        await take(cache.lock("a", wait=wait))
    await queued(cache, 0)
    await holder.finish()
    await take(cache.lock("a", wait=0))


async def test_an_error_in_the_body_passes_and_frees_the_lock(cache):
    with pytest.raises(TimeoutError, match="its own"):
        async with cache.lock("a"):
            raise TimeoutError("its own")
    assert not await cache.lock("a").locked()


async def test_it_is_reentrant_for_its_task_only(cache):
    async with cache.lock("a") as outer:
        async with cache.lock("a", wait=0) as inner:
            assert inner.token == outer.token
        await outer.acquire()
        await outer.release()
        assert await outer.owned()
        with pytest.raises(LockTimeout):
            await in_another_task(take(cache.lock("a", wait=0)))
    assert not await outer.locked()


@pytest.mark.parametrize("detach", [False, True])
async def test_a_detached_loader_is_another_task(cache, detach):
    async with cache.lock("a") as lock:
        assert await cache.get_or_load("k", lock.owned, ttl=60, detach=detach) is not detach


async def test_two_tasks_that_share_an_object_cannot_release_each_other(cache):
    lock = cache.lock("a")
    holder = await holding(lock)
    assert await lock.locked() and not await lock.owned()
    with pytest.raises(RuntimeError, match="does not hold"):
        await lock.release()
    with pytest.raises(RuntimeError, match="does not hold"):
        _ = lock.token
    assert await lock.locked()
    await holder.finish()


async def test_release_inside_async_with_is_refused(cache):
    async with cache.lock("a") as lock:
        with pytest.raises(RuntimeError, match="async with"):
            await lock.release()
        assert await lock.owned()


async def test_wait_for_and_shield_act_for_their_caller(cache):
    lock = cache.lock("a")
    await asyncio.wait_for(lock.acquire(), 10)
    await settled(cache)
    assert await lock.owned()
    await asyncio.shield(lock.release())
    assert not await lock.locked()


async def test_a_task_that_ends_and_drops_the_object_gives_its_lock_up(cache):
    async def forgetful():
        await cache.lock("a").acquire()

    await in_another_task(forgetful())
    await soon(take(cache.lock("a")))


async def test_a_loop_that_ends_and_drops_the_object_gives_its_lock_up(cache):
    async def forgetful():
        await cache.lock("a").acquire()

    await elsewhere(forgetful())
    assert not await cache.lock("a").locked()


async def guarded_rows(lock):
    async with lock:
        yield 1
        yield 2


async def test_a_generator_that_is_dropped_gives_its_lock_up(cache):
    async for _ in guarded_rows(cache.lock("a")):
        break
    await soon(in_another_task(take(cache.lock("a"))))


async def test_a_generator_that_is_dropped_inside_a_block_leaves_that_block_its_hold(cache):
    async with cache.lock("a") as lock:
        await anext(rows := guarded_rows(lock))
        await in_another_task(rows.aclose())
        assert await lock.owned()
    assert not await lock.locked()


async def test_a_generator_that_outlives_its_task_keeps_its_hold(cache):
    rows = guarded_rows(cache.lock("a"))
    await in_another_task(anext(rows))
    with pytest.raises(LockTimeout):
        await take(cache.lock("a", wait=0))
    assert [row async for row in rows] == [2]
    await take(cache.lock("a", wait=0))


async def test_clear_does_not_touch_a_lock(cache):
    async with cache.lock("a") as lock:
        assert await cache.clear() and await cache.invalidate("a")
        assert await lock.owned()


async def test_events(cache):
    events = record(cache)
    holder = await holding(cache.lock("a"))
    with pytest.raises(LockTimeout):
        await take(cache.lock("a", wait=0))
    await remove(cache, "a")
    with pytest.raises(LockLost):
        await holder.finish()
    expected = ["lock_wait", "lock_acquired", "lock_wait", "lock_failed", "lock_lost"]
    assert kinds(events, "lock") == expected


# As a decorator


@dataclass
class Order:
    id: str


async def test_a_decorator_fills_in_the_name_as_an_f_string_would(cache):
    @cache.lock("order:{order.id}:{step}", wait=0)
    async def ship(order: Order, step: int = 1) -> bool:
        """Ships."""
        return await cache.lock(f"order:{order.id}:{step}").owned()

    assert inspect.iscoroutinefunction(ship) and ship.__doc__ == "Ships."
    holder = await holding(cache.lock("order:eu:7:1"))
    assert await ship(Order("eu:7"), step=2)
    with pytest.raises(LockTimeout):
        await ship(order=Order("eu:7"))
    await holder.finish()


async def test_a_bad_template_is_an_error(cache):
    async def ship(order): ...

    with pytest.raises(ValueError, match="'ordr'"):
        cache.lock("order:{ordr}")(ship)
    with pytest.raises(TypeError, match="generator"):
        cache.lock("order")(guarded_rows)
    with pytest.raises(UnstableKey, match="order"):
        await cache.lock("order:{order}")(ship)(object())


# Renewal and loss


async def test_a_lease_is_renewed_for_as_long_as_it_is_held(cache):
    renewals = spy(cache._lifetime.engine().waiting, "renew")
    async with cache.lock("a", lease=0.9) as lock:
        await until(lambda: len(renewals) >= 4)
        assert await lock.owned()


@pytest.mark.parametrize(
    ("terms", "why"),
    [({"lease": 0.4, "renew": False}, "lease ran out"), ({"max_hold": 0.1}, "max_hold")],
)
async def test_a_hold_that_runs_out_is_cancelled_and_passed_on(cache, terms, why):
    holder = await holding(cache.lock("a", **terms))
    successor = Holder(cache.lock("a"))
    with pytest.raises(LockLost, match=why):
        await holder.ended()
    await successor.finish()


async def test_a_takeover_cancels_the_body_at_the_next_renewal(cache):
    holder = await holding(cache.lock("a", lease=1))
    await remove(cache, "a")
    async with cache.lock("a") as mine:
        with pytest.raises(LockLost, match="taken over"):
            await holder.ended()
        await settled(cache)
        assert await mine.owned()


async def test_releasing_a_lost_lock_does_not_free_its_successor(cache):
    lock = cache.lock("a")
    await lock.acquire()
    await remove(cache, "a")
    successor = await holding(lock)
    assert not await lock.owned()
    with pytest.raises(LockLost):
        await lock.release()
    assert await lock.locked()
    await successor.finish()


async def test_blocks_on_one_object_each_end_their_own_hold(cache):
    lock = cache.lock("a")
    unaware = await holding(lock)
    await remove(cache, "a")
    await take(lock)
    with pytest.raises(LockLost):
        await unaware.finish()


async def test_a_loss_ends_the_outermost_block_and_leaves_no_cancellation(cache):
    with pytest.raises(LockLost):
        async with asyncio.timeout(10), cache.lock("a", max_hold=0.05):
            try:
                async with cache.lock("a"):
                    await forever()
            except LockLost:
                await forever()
    assert asyncio.current_task().cancelling() == 0


async def test_a_body_that_swallows_the_cancellation_is_still_told(cache):
    with pytest.raises(LockLost):
        async with cache.lock("a", max_hold=0.05):
            with pytest.raises(asyncio.CancelledError):
                await soon(forever())


async def test_a_holder_that_blocked_its_loop_knows_by_the_clock(cache):
    await take(cache.lock("a"))
    lock = cache.lock("a", lease=0.3)
    await lock.acquire()
    time.sleep(0.31)
    with pytest.raises(LockLost):
        await lock.acquire()
    with pytest.raises(LockLost):
        await lock.release()


async def test_a_lock_that_is_taken_again_after_a_loss_is_renewed(cache):
    lock = cache.lock("a", lease=0.9)
    with pytest.raises(LockLost):
        async with lock:
            await remove(cache, "a")
            await soon(forever())
    renewals = spy(cache._lifetime.engine().waiting, "renew")
    async with lock:
        await until(lambda: len(renewals) >= 2)


# Waiting


async def test_waiters_are_served_in_order_and_no_newcomer_jumps_in(cache):
    lock, served = cache.lock("a"), []

    async def wait(number):
        async with lock:
            served.append(number)

    waiters = []
    async with lock:
        for number in range(6):
            call = elsewhere(wait(number)) if number == 3 else wait(number)
            waiters.append(in_another_task(call))
            await queued(cache, number + 1)
    await soon(wait(6))
    await asyncio.gather(*waiters)
    assert served == list(range(7))


async def test_each_hand_over_wakes_one_waiter(cache):
    await listening(cache)
    async with cache.lock("a"):
        waiters = [in_another_task(take(cache.lock("a"))) for _ in range(100)]
        await queued(cache, 100)
        looks = spy(locks_of(cache), "acquire")
    await soon(asyncio.gather(*waiters))
    assert 100 <= len(looks) < 115


async def test_the_waiters_of_a_dead_process_cost_one_offer(cache):
    async with cache.lock("a"):
        await leave_dead_waiters(cache, "a", 50)
        waiter = Holder(cache.lock("a"))
        await queued(cache, 51)
        await listening(cache)
        await asyncio.sleep(0.3)  # Past the look that follows a time without messages.
    await waiter.finish()


async def test_a_dead_holder_is_succeeded_when_its_lease_runs_out(cache):
    await listening(cache)
    # Long enough for both to be seen in the queue, which on a cluster takes a scan of each shard.
    assert (await locks_of(cache).acquire(b"k:{a}", b"dead", 3, queue=False)).fence
    first, second = Holder(cache.lock("a")), Holder(cache.lock("a"))
    await queued(cache, 2)
    first.cancel()
    await second.finish()


# Cancellation


@both_cancellations
@pytest.mark.parametrize("turns", [1, 2, 3, 5])
async def test_cancelled_while_acquiring(cache, start, turns):
    await take(cache.lock("a"))
    holder = Holder(cache.lock("a"), start)
    for _ in range(turns):
        await asyncio.sleep(0)
    holder.cancel()
    await holder.ended()
    await settled(cache)
    await take(cache.lock("a", wait=0))


@both_cancellations
@pytest.mark.parametrize("turns", [0, 1, 2, 3])
async def test_cancelled_in_the_body_or_while_releasing(cache, start, turns):
    holder = await holding(cache.lock("a"), start)
    if turns:
        holder.leave()
    for _ in range(turns):
        await asyncio.sleep(0)
    holder.cancel()
    await holder.ended()
    await settled(cache)
    await take(cache.lock("a", wait=0))


@both_cancellations
@pytest.mark.parametrize("offered", [False, True])
async def test_a_cancelled_waiter_passes_its_turn_on(cache, start, offered):
    await listening(cache)
    async with cache.lock("a"):
        first = Holder(cache.lock("a"), start)
        await queued(cache, 1)
        second = Holder(cache.lock("a"))
        await queued(cache, 2)
        if not offered:
            first.cancel()
            await queued(cache, 1)
    first.cancel()
    await first.ended()
    await second.finish()


async def test_a_cancellation_from_outside_is_not_turned_into_a_loss(cache):
    holder = await holding(cache.lock("a"))
    (hold,) = cache._lifetime.engine().waiting.holds
    hold.lose("the test says so")
    holder.cancel()
    await holder.ended()
    assert holder.task.cancelled()
