"""Runs the contract's tests on the blocking face.

Each call that a test awaits on its own loop is made instead through `.sync`, in a thread that
stands for the calling task. Loaders still run on that loop, where their gates are, while the thread
blocks. Calls made `elsewhere` stay async, so those tests also set one face against the other.

Tests count on calls that start together reaching their loads in order, and before any loader runs.
So cached calls take turns: each has its turn until it first waits for a load, or returns.
"""

import asyncio
import functools
import inspect
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from types import SimpleNamespace
from weakref import WeakKeyDictionary

from asynccache import BloomFilter, Cache, Lock, RateLimiter
from asynccache._api.batch import BatchHelpers
from asynccache._api.engine import Engine
from asynccache._api.function import Helpers
from asynccache._api.invalidating import Invalidating
from asynccache._core.blocking_driver import BlockingDriver
from asynccache._support import coroutines
from asynccache._support.blocking import block
from asynccache._support.loop_thread import own

LEFT_OUT = {
    "It cancels a caller, and a thread cannot be cancelled": """
        test_cancellation test_progress
        test_a_load_whose_callers_have_left_gives_up_its_place
        test_a_nested_load_that_outlives_its_caller_keeps_the_place
        test_an_unfinished_rebuild_changes_nothing
        test_a_large_set_many_that_is_cancelled_does_not_erase_later_writes
        test_every_load_start_has_an_end
        test_a_hold_that_runs_out_is_cancelled_and_passed_on
        test_a_takeover_cancels_the_body_at_the_next_renewal
        test_a_loss_ends_the_outermost_block_and_leaves_no_cancellation
        test_a_body_that_swallows_the_cancellation_is_still_told
        test_a_lock_that_is_taken_again_after_a_loss_is_renewed
        test_a_dead_holder_is_succeeded_when_its_lease_runs_out
        test_cancelled_while_acquiring test_cancelled_in_the_body_or_while_releasing
        test_a_cancelled_waiter_passes_its_turn_on
        test_a_cancellation_from_outside_is_not_turned_into_a_loss
    """,
    "It is about decorating or checking, and does no I/O": """
        test_claims test_functions test_options test_a_closure_made_for_another_request_is_refused
    """,
    "It is about the turns, the stack or the parts of the caller's loop": """
        test_a_local_hit_does_not_suspend
        test_other_copies_survive_an_invalidation
        test_nested_calls_are_not_shed
        test_stale_if_error_counts_until_the_reload_fails
        test_a_late_caller_does_not_wait_for_a_load_that_is_slow_already
        test_wait_for_and_shield_act_for_their_caller test_a_detached_loader_is_another_task
        test_a_lease_is_renewed_for_as_long_as_it_is_held test_each_hand_over_wakes_one_waiter
        test_a_holder_that_blocked_its_loop_knows_by_the_clock
        test_callers_whose_data_is_all_too_old_do_not_load_in_single_file
        test_a_recursion_that_is_too_deep_leaves_nothing_behind
        test_a_result_that_outlasts_its_lease_to_encode_is_stored
        test_compare_and_set_does_not_carry_a_value_over_an_invalidation
        test_incr_does_not_continue_an_entry_that_it_has_not_checked
    """,
}
"""Modules and tests, by reason. `tests/blocking` has their counterparts for threads."""

_threads = WeakKeyDictionary()
_test = SimpleNamespace()
"""The running test's `loop`, and the lock for its calls' `turn`."""
_this_thread = threading.local()


def leaves_out(item):
    if not hasattr(item, "callspec") or item.callspec.params.get("url") != "blocking":
        return False
    return not {item.path.stem, item.originalname}.isdisjoint(" ".join(LEFT_OUT.values()).split())


def install(monkeypatch):
    _test.turn = asyncio.Lock()
    for kind in (Cache, RateLimiter, BloomFilter):
        for name, method in list(vars(kind).items()):
            if inspect.iscoroutinefunction(method) and name[0] != "_" and name != "aclose":
                monkeypatch.setattr(
                    kind, name, _routed(method, _through_sync(name), in_turn=name == "get_or_load")
                )
    for kind, name in [(Helpers, "caller"), (BatchHelpers, "caller"), (Helpers, "_method")]:
        monkeypatch.setattr(kind, name, _routing(vars(kind)[name]))
    exit_ = _routed(Invalidating.__aexit__, Invalidating.__exit__)
    monkeypatch.setattr(Invalidating, "__aexit__", exit_)
    monkeypatch.setattr(coroutines, "_application_loop", _loop_after_all_turns)
    monkeypatch.setattr(BlockingDriver, "wait", _ending_the_turn(BlockingDriver.wait))
    monkeypatch.setattr(Engine, "idle", _with_own_loop(Engine.idle))
    _route_locks(monkeypatch)


def _route_locks(monkeypatch):
    """A hold belongs to a thread in one context, so these calls keep their thread's."""
    pairs = {name: _through_sync(name) for name in ("acquire", "release", "locked", "owned")}
    for name, blocking in {
        **pairs,
        "__aenter__": Lock.__enter__,
        "__aexit__": Lock.__exit__,
    }.items():
        monkeypatch.setattr(Lock, name, _routed(vars(Lock)[name], blocking, in_context=False))
    token = Lock.token.fget
    ask = lambda lock: _thread().submit(token, lock).result()  # noqa: E731
    monkeypatch.setattr(Lock, "token", property(lambda it: (ask if _is_the_tests() else token)(it)))


def _is_the_tests():
    return threading.current_thread() is threading.main_thread()


def _through_sync(name):
    return lambda target, /, *args, **kwargs: getattr(target.sync, name)(*args, **kwargs)


def _routed(awaited, blocking, in_context=True, in_turn=False):
    # It gets other globals.
    is_the_tests, in_a_thread = _is_the_tests, _in_turn if in_turn else _in_a_thread

    @functools.wraps(awaited)
    async def routed(*args, **kwargs):
        if is_the_tests():
            return await in_a_thread(lambda: blocking(*args, **kwargs), in_context)
        return await awaited(*args, **kwargs)

    return routed


def _routing(make):
    """For a method of `Helpers` that makes the function or one of its helpers."""

    def routing(helpers, *name):
        made, policy = make(helpers, *name), helpers.policy
        if helpers._blocks or not inspect.iscoroutinefunction(made):
            return made
        # In the caller's thread, as by default, unless the test counts on a background load.
        goes_on = bool(policy.expiry.stale_for) or policy.expiry.soft_timeout < math.inf
        twin = helpers.blocking(detach=policy.detach and goes_on)
        blocking = make(twin, *name)
        return _routed(
            made, blocking if name else lambda *a, **k: block(blocking(*a, **k)), in_turn=not name
        )

    return routing


def _thread():
    if (task := asyncio.current_task()) not in _threads:
        _threads[task] = ThreadPoolExecutor(1)
        task.add_done_callback(lambda task: _threads.pop(task).shutdown(wait=False))
    return _threads[task]


async def _in_a_thread(call, in_context):
    _test.loop, context = asyncio.get_running_loop(), copy_context()

    def run():
        try:
            return context.run(call) if in_context else call(), None
        except BaseException as error:  # A future would replace some kinds with its own.
            return None, error

    result, error = await asyncio.wrap_future(_thread().submit(run))
    if error:
        raise error
    return result


async def _in_turn(call, in_context):
    loop, ended = asyncio.get_running_loop(), []
    turn = _test.turn

    def end():
        if not ended:
            ended.append(True)
            loop.call_soon_threadsafe(turn.release)

    def run():
        _this_thread.end_turn = end
        try:
            return call()
        finally:
            end()

    await turn.acquire()
    return await _in_a_thread(run, in_context)


def _end_turn():
    getattr(_this_thread, "end_turn", list)()


def _ending_the_turn(wait):
    return lambda driver, waiter: _end_turn() or wait(driver, waiter)


def _loop_after_all_turns():
    async def queue():
        async with _test.turn:
            pass

    _end_turn()
    asyncio.run_coroutine_threadsafe(queue(), _test.loop).result(60)
    return _test.loop


def _with_own_loop(idle):
    async def both(engine, timeout=None):
        await idle(engine, timeout)
        if _is_the_tests() and (site := engine.writer._invalidator.sites.get(own.loop)):
            async with asyncio.timeout(timeout):
                while not await own.visit(_is_idle, site):
                    await asyncio.sleep(0.002)

    return both


async def _is_idle(site):
    return site.table.is_idle and not site.tasks.running
