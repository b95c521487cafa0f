"""How many calls a second one process makes, and what each costs it."""

import asyncio
import gc
import time
from collections.abc import Awaitable, Callable, Iterator
from itertools import islice

_CALLS_BETWEEN_LOOKS = 64
"""A lone task looks at the clock this seldom, since a local hit costs little more than that."""


async def calls_a_second(
    call: Callable[[int], Awaitable[object]], ids: Iterator[int], tasks: int, seconds: float
) -> tuple[int, int]:
    """The rate and the number of calls, by `tasks` tasks that each take the next id."""
    gc.collect()
    start = time.monotonic()
    stride = _CALLS_BETWEEN_LOOKS if tasks == 1 else 1
    calls = await _repeat(call, ids, tasks, start + seconds, stride)
    return round(calls / (time.monotonic() - start)), calls


async def cpu_per_call(
    call: Callable[[int], Awaitable[object]], ids: Iterator[int], tasks: int, seconds: float
) -> float:
    """Seconds of this process's CPU time for each call, over about `seconds` of calls."""
    gc.collect()
    start = time.process_time()
    calls = await _repeat(call, ids, tasks, time.monotonic() + seconds, stride=1)
    return (time.process_time() - start) / calls


def blocking_cpu_per_call(
    call: Callable[[int], object], ids: Iterator[int], seconds: float
) -> float:
    """The same for blocking calls, one at a time."""
    gc.collect()
    start, deadline, calls = time.process_time(), time.monotonic() + seconds, 0
    while not calls or time.monotonic() < deadline:
        call(next(ids))
        calls += 1
    return (time.process_time() - start) / calls


async def _repeat(
    call: Callable[[int], Awaitable[object]],
    ids: Iterator[int],
    tasks: int,
    deadline: float,
    stride: int,
) -> int:
    async def caller() -> int:
        calls = 0
        while not calls or time.monotonic() < deadline:
            for id in islice(ids, stride):
                await call(id)
            calls += stride
        return calls

    return sum(await asyncio.gather(*(caller() for _ in range(tasks))))
