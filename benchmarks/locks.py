"""`cache.lock` beside redis-py's asyncio `Lock`: alone, side by side, and with a long queue."""

import asyncio
import dataclasses
import gc
import random
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import redis.asyncio

from asynccache import Cache
from benchmarks.harness.options import Options
from benchmarks.harness.report import Check, Report, announce, no_errors
from benchmarks.harness.rounds import interleave, median, medians_of, percentile, typical
from benchmarks.harness.site import Address, Site, open_site
from benchmarks.harness.slowlog import timing_scripts
from benchmarks.harness.workers import Worker, Workers

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PLAIN = "redis-py Lock"
OURS = "asynccache"
ROWS = (PLAIN, OURS)

LEASE = 30
SECONDS = 0.5
TASKS = 256
FEW, WAITERS, MANY = QUEUES = (50, 200, 800)
POLL = 0.1
"""redis-py's default pause between attempts."""


@dataclass(frozen=True)
class Pairs:
    per_second: int
    errors: Counter[str]


@dataclass(frozen=True)
class Queue:
    waits_ms: list[float]
    """In order, from the moment at which the first holder released the lock."""
    commands: int
    lost_updates: int
    errors: Counter[str]

    @property
    def p99(self) -> float:
        return percentile(self.waits_ms, 99)

    @property
    def commands_each(self) -> float:
        """Less the read and the write that each holder makes."""
        return self.commands / len(self.waits_ms) - 2

    @property
    def ms_each(self) -> float:
        return self.waits_ms[-1] / len(self.waits_ms)


class LockWorker(Worker):
    def __init__(self, index: int, address: Address, options: Options) -> None:
        super().__init__(index, address, options)
        self.cache = cache = Cache(address.url, namespace=address.namespace)
        self.client = client = redis.asyncio.Redis.from_url(address.url, max_connections=MANY + 1)
        self.counter = f"{address.namespace}:counter"
        self.locks: dict[str, Callable[[str], Any]] = {
            PLAIN: lambda name: client.lock(f"{address.namespace}:plain:{name}", timeout=LEASE),
            OURS: lambda name: cache.lock(name, lease=LEASE),
        }
        self.chance = random.Random(f"{options.seed}:{index}")

    async def pairs(self, row: str, tasks: int) -> Pairs:
        make, errors = self.locks[row], Counter[str]()

        async def work(number: int) -> int:
            done, name = 0, f"order:{number}"
            while time.monotonic() < deadline:
                try:
                    async with make(name):
                        done += 1
                except Exception as error:
                    errors[type(error).__name__] += 1
            return done

        gc.collect()
        start = time.monotonic()
        deadline = start + SECONDS
        done = sum(await asyncio.gather(*map(work, range(tasks))))
        return Pairs(round(done / (time.monotonic() - start)), errors)

    async def block(self, row: str) -> None:
        if self.index == 0:
            await self.client.set(self.counter, 0)
            self.first = self.locks[row]("hot")
            await self.first.acquire()

    async def queue_up(self, row: str, waiters: int) -> None:
        async def wait() -> float:
            # Pollers that arrive together stay in step, which is their worst case.
            await asyncio.sleep(self.chance.uniform(0, POLL))
            async with self.locks[row]("hot"):
                granted = time.monotonic()
                await self.client.set(self.counter, await self.count() + 1)
            return granted

        gc.collect()
        self.waiting = [asyncio.create_task(wait()) for _ in self.share(range(waiters))]
        await asyncio.sleep(2 * POLL)

    async def drain(self) -> tuple[float, list[float], Counter[str]]:
        """When this step began, when each waiter got the lock, and the errors."""
        began = time.monotonic()
        if self.index == 0:
            await self.first.release()
        results = await asyncio.gather(*self.waiting, return_exceptions=True)
        errors = Counter(type(r).__name__ for r in results if isinstance(r, BaseException))
        return began, [r for r in results if isinstance(r, float)], errors

    async def count(self) -> int:
        return int(await self.client.get(self.counter) or 0)

    async def aclose(self) -> None:
        await self.client.aclose()
        await self.cache.aclose()


def _measure_pairs(site: Site, options: Options, count: int) -> dict[int, dict[str, list[Pairs]]]:
    with Workers(LockWorker, site.address, dataclasses.replace(options, processes=1)) as pool:

        def measure(tasks: int) -> dict[str, list[Pairs]]:
            def once(row: str) -> Pairs:
                return pool.run(LockWorker.pairs, row, tasks)[0]

            for row in ROWS:
                once(row)
            return interleave(ROWS, once, rounds=count, seed=options.seed)

        return {tasks: measure(tasks) for tasks in (1, TASKS)}


def _measure_queues(site: Site, options: Options, count: int) -> dict[int, dict[str, list[Queue]]]:
    with Workers(LockWorker, site.address, options) as pool:

        def once(row: str, waiters: int) -> Queue:
            pool.run(LockWorker.block, row)
            pool.run(LockWorker.queue_up, row, waiters)
            with site.counting_commands() as commands:
                parts = pool.run(LockWorker.drain)
            released = parts[0][0]
            waits = sorted(round((at - released) * 1000, 2) for _, ats, _ in parts for at in ats)
            lost = len(waits) - pool.run(LockWorker.count)[0]
            errors = sum((errors for _, _, errors in parts), Counter[str]())
            return Queue(waits, commands.total(), lost, errors)

        def measure(waiters: int) -> dict[str, list[Queue]]:
            return interleave(ROWS, lambda row: once(row, waiters), rounds=count, seed=options.seed)

        for row in ROWS:
            once(row, FEW)
        return {waiters: measure(waiters) for waiters in QUEUES}


def run(options: Options) -> Report:
    count = options.rounds or 3
    title = f"Locks: uncontended, {TASKS} independent ones, and {WAITERS} waiters on one"
    with open_site(options.redis_url) as site, timing_scripts(site, options) as scripts:
        announce(title, site.description)
        pairs = _measure_pairs(site, options, count)
        queues = _measure_queues(site, options, count)

    def speed(tasks: int, row: str) -> float:
        return median(result.per_second for result in pairs[tasks][row])

    def queue(waiters: int, row: str) -> Queue:
        return typical(queues[waiters][row], lambda result: result.p99)

    alone, parallel = (speed(tasks, OURS) / max(1, speed(tasks, PLAIN)) for tasks in (1, TASKS))
    paired = {f"{row}, {n} tasks": rows[row] for n, rows in pairs.items() for row in ROWS}
    queued = {f"{row}, {n} waiters": rows[row] for n, rows in queues.items() for row in ROWS}
    errors = [result.errors for results in paired.values() for result in results]
    errors += [result.errors for results in queued.values() for result in results]
    lost = sum(result.lost_updates for results in queued.values() for result in results)
    return Report(
        title=title,
        redis=site.description,
        table={
            row: {
                "pairs/s, 1 task": speed(1, row),
                f"{TASKS} tasks": speed(TASKS, row),
                "p99 wait ms": queue(WAITERS, row).p99,
                **{f"commands at {n}": queue(n, row).commands_each for n in QUEUES},
            }
            for row in ROWS
        },
        notes=(
            f"{medians_of(count)}. A pair is an acquire and a release, in one "
            f"process, for {SECONDS:g} s. Waiters are spread over {options.processes} processes "
            "and queue behind a holder; each then reads and writes a counter under the lock. The "
            f"wait is that of {WAITERS} waiters, from that holder's release. Commands are Redis's "
            "count per hand-over with so many waiters, and include those inside scripts. redis-py "
            f"has its defaults, so it polls every {POLL:g} s."
        ),
        checks=[
            no_errors(errors),
            Check("no update is lost under either lock", f"{lost:,}", not lost),
        ],
        figures={
            "uncontended, times redis-py's rate": f"{alone:.1f}",
            f"{TASKS} independent locks, times redis-py's rate": f"{parallel:.1f}",
            f"a hand-over among {FEW} and {MANY} waiters, ms": " and ".join(
                f"{queue(waiters, OURS).ms_each:.2f}" for waiters in (FEW, MANY)
            ),
            **scripts.figures(),
        },
        rounds={**paired, **queued},
        draw=lambda axes: _draw(axes, {row: queue(WAITERS, row) for row in ROWS}),
    )


def _draw(axes: "Axes", queues: Mapping[str, Queue]) -> None:
    for row, queue in queues.items():
        served = range(1, len(queue.waits_ms) + 1)
        axes.step(queue.waits_ms, served, where="post", label=row, linewidth=1.8)
    axes.set(xlabel="ms since the first holder released", ylabel="waiters served", xlim=(0, None))
