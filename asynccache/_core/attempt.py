"""One run of a loader, in whichever task it falls to."""

import asyncio
import functools
import math
from inspect import isawaitable
from time import perf_counter
from types import TracebackType
from typing import Any, NamedTuple, TypeAlias

from asynccache._core import scope
from asynccache._core.policy import Policy, Request
from asynccache._core.process import Process
from asynccache._core.shield import Slot
from asynccache._keys.binding import Arguments, Keywords
from asynccache._store.protocols import Life
from asynccache._support.errors import LoadTimeout
from asynccache._support.timers import Alarms
from asynccache._values.entry import Packed


class Loaded(NamedTuple):
    value: Packed
    life: Life | None = None
    """None if it is not to be stored."""
    degraded: bool = False


class Failed(NamedTuple):
    error: BaseException
    traceback: TracebackType | None = None
    personal: bool = False
    """It is about the runner, such as its deadline, so other callers must not get it."""


class Private(NamedTuple):
    """A result that is for the runner alone, and so need not be encoded."""

    value: Any


Result: TypeAlias = Loaded | Failed | Private


def is_shared(result: Result) -> bool:
    return isinstance(result, Loaded) or (isinstance(result, Failed) and not result.personal)


def timed_out(policy: Policy, timeout: float) -> LoadTimeout:
    return LoadTimeout(
        f"{policy.meter.name} had no value within load_timeout ({timeout:g} s). "
        "Raise load_timeout, or give it a fallback."
    )


class Limit(NamedTuple):
    alarms: Alarms
    timeout: float
    deadline: float


async def attempt(process: Process, request: Request, slot: Slot, limit: Limit) -> Result:
    """Run the loader and encode its result at once. Only cancellation is raised."""
    policy, name, _, args, kwargs = request
    inside = scope.Scope(process.observers, (name,), slot)
    value = await run_loader(policy, args, kwargs, inside, limit)
    return value if type(value) is Failed else encode(process, policy, value, inside)


async def run_loader(
    policy: Policy, args: Arguments, kwargs: Keywords, inside: scope.Scope, limit: Limit
) -> Any:
    """What it returns, or a `Failed`."""
    task = asyncio.current_task()
    cancellations = task.cancelling() if task else 0
    timer = asyncio.Timeout(None)
    expire = functools.partial(timer.reschedule, 0)
    bell = None if limit.deadline == math.inf else limit.alarms.set(limit.deadline, expire)
    policy.meter.record("load_start")
    started = perf_counter()
    try:
        with inside:
            async with timer:
                if not isawaitable(call := policy.loader(*args, **kwargs)):
                    raise TypeError(
                        f"The loader returned a {type(call).__name__}, which cannot be awaited. "
                        "Make it async; for blocking code, pass lambda: asyncio.to_thread(...)."
                    )
                value = await call
    except Exception as raised:
        error = timed_out(policy, limit.timeout) if timer.expired() else raised
        policy.meter.record("load_error", perf_counter() - started, error)
        # Some drivers turn a cancellation into an error of their own.
        interrupted = timer.expired() or (task is not None and task.cancelling() > cancellations)
        return Failed(error, error.__traceback__, interrupted or inside.private)
    except BaseException:
        policy.meter.record("load_cancelled", perf_counter() - started)
        raise
    finally:
        if bell:
            bell.cancel(expire)
    policy.meter.record("load", perf_counter() - started)
    return value


def encode(process: Process, policy: Policy, value: Any, inside: scope.Scope) -> Result:
    if inside.private:
        return Private(value)
    try:
        packed = policy.serializer.pack(value)
        life = None if inside.degraded else policy.expiry.life_of(value)
    except Exception as error:
        policy.meter.stats.load_errors += 1
        return Failed(error, error.__traceback__)
    fits = life and process.fits(packed.payload, policy.meter.name)
    return Loaded(packed, life if fits else None, inside.degraded)
