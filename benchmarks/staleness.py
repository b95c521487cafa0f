"""Readers race writers. A read is stale if it is older than a write that returned before it."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import redis.asyncio

from asynccache import Cache
from benchmarks.harness.options import Options
from benchmarks.harness.origin import LONG_TTL
from benchmarks.harness.peers import NEVER_STALE, TIERS
from benchmarks.harness.report import Check, Report, announce, no_errors
from benchmarks.harness.rounds import interleave, median
from benchmarks.harness.site import open_site
from benchmarks.harness.slowlog import timing_scripts
from benchmarks.harness.tier import until_serving
from benchmarks.harness.workers import Worker, Workers, seconds_until, soon

if TYPE_CHECKING:
    from matplotlib.axes import Axes

UPDATE = "update the cache"
BEFORE = "delete before the write"
AFTER = "delete after the write"
DOUBLE = "delayed double delete"
ROWS = (UPDATE, BEFORE, AFTER, DOUBLE, *TIERS)

KEYS = 50
READERS, WRITERS = 16, 2
"""Tasks in each process."""
SECONDS = 2.0
READ_EVERY, WRITE_EVERY = 0.01, 0.02
TRAVEL = 0.002
"""The mean time that a statement takes to reach the database, and its reply to come back."""
SECOND_DELETE_AFTER = 0.05


@dataclass(frozen=True)
class Outcome:
    """Each read has the instant at which it began, and each write that at which it returned."""

    reads: list[tuple[float, int, int]]
    writes: list[tuple[float, int, int]]
    queries: int
    errors: Counter[str]


@dataclass(frozen=True)
class Round:
    reads: int
    writes: int
    queries: int
    stale: int
    longest_ms: float
    errors: Counter[str]


class StalenessWorker(Worker):
    """The database is a Redis counter for each row, so that all processes share it."""

    async def prepare(self, row: str, namespace: str) -> None:
        self.row, self.queries = row, 0
        self.chance = random.Random(f"{self.options.seed}/{self.index}")
        self.redis = redis.asyncio.Redis.from_url(self.address.url)
        self.cache = Cache(self.address.url, namespace=namespace, local=TIERS.get(row, False))
        cached = self.cache.cached(LONG_TTL, key="row:{id}")(self._select)
        self.read = cached if row in TIERS else self._cache_aside
        await (until_serving(self.cache) if TIERS.get(row) else self.cache.get("connect"))
        await asyncio.gather(*(self.redis.ping() for _ in range(READERS + WRITERS)))

    async def race(self, start: float) -> Outcome:
        reads, writes, errors = [], [], Counter[str]()

        async def read(id: int) -> None:
            reads.append((time.monotonic(), id, await self.read(id)))

        async def write(id: int) -> None:
            version = await self._write(id, group)
            writes.append((time.monotonic(), id, version))

        async def client(act: Callable[[int], Awaitable[None]], every: float) -> None:
            while time.monotonic() < start + SECONDS:
                await self._wait(every)
                try:
                    await act(self.chance.randrange(KEYS))
                except Exception as error:
                    errors[type(error).__name__] += 1

        await asyncio.sleep(seconds_until(start))
        async with asyncio.TaskGroup() as group:
            for act, every in [(read, READ_EVERY)] * READERS + [(write, WRITE_EVERY)] * WRITERS:
                group.create_task(client(act, every))
        return Outcome(reads, writes, self.queries, errors)

    async def _cache_aside(self, id: int) -> int:
        if (cached := await self.redis.get(self._key(id))) is not None:
            return int(cached)
        version = await self._select(id)
        await self.redis.set(self._key(id), version, ex=LONG_TTL)
        return version

    async def _write(self, id: int, background: asyncio.TaskGroup) -> int:
        if self.row in TIERS:
            async with self.cache.invalidating(f"row:{id}"):
                return await self._update(id)
        if self.row == BEFORE:
            await self.redis.delete(self._key(id))
        version = await self._update(id)
        if self.row == UPDATE:
            await self.redis.set(self._key(id), version, ex=LONG_TTL)
        if self.row in (AFTER, DOUBLE):
            await self.redis.delete(self._key(id))
        if self.row == DOUBLE:
            background.create_task(self._delete_later(id))
        return version

    async def _delete_later(self, id: int) -> None:
        await asyncio.sleep(SECOND_DELETE_AFTER)
        await self.redis.delete(self._key(id))

    async def _select(self, id: int) -> int:
        self.queries += 1
        return await self._statement(id, 0)

    async def _update(self, id: int) -> int:
        return await self._statement(id, 1)

    async def _statement(self, id: int, change: int) -> int:
        await self._wait(TRAVEL)
        version = await self.redis.incrby(f"{self.address.namespace}:table:{id}", change)
        await self._wait(TRAVEL)
        return int(version)

    async def _wait(self, mean: float) -> None:
        await asyncio.sleep(self.chance.expovariate(1 / mean))

    def _key(self, id: int) -> str:
        return f"{self.address.namespace}:textbook:{id}"

    async def aclose(self) -> None:
        await self.cache.aclose()
        await self.redis.aclose()


def judge(outcomes: list[Outcome]) -> Round:
    writes: dict[int, list[tuple[float, int]]] = {id: [] for id in range(KEYS)}
    for at, id, version in sorted(write for outcome in outcomes for write in outcome.writes):
        writes[id].append((at, version))
    reads = [read for outcome in outcomes for read in outcome.reads]
    overdue = [
        began - next((at for at, version in writes[id] if version > seen), began)
        for began, id, seen in reads
    ]
    return Round(
        reads=len(reads),
        writes=sum(map(len, writes.values())),
        queries=sum(outcome.queries for outcome in outcomes),
        stale=sum(seconds > 0 for seconds in overdue),
        longest_ms=max([0.0, *overdue]) * 1000,
        errors=sum((outcome.errors for outcome in outcomes), Counter[str]()),
    )


def run(options: Options) -> Report:
    count = options.rounds or 2
    title = f"Stale reads: {options.processes} processes read and write {KEYS} rows"
    with open_site(options.redis_url) as site, timing_scripts(site, options) as scripts:
        announce(title, site.description)

        def measure(row: str) -> Round:
            with Workers(StalenessWorker, site.address, options) as pool:
                pool.run(
                    StalenessWorker.prepare, row, f"{site.address.namespace}:{ROWS.index(row)}"
                )
                outcomes = pool.run(StalenessWorker.race, soon())
            site.clean()
            return judge(outcomes)

        rounds = interleave(ROWS, measure, rounds=count, seed=options.seed)

    table = {row: _summary(results) for row, results in rounds.items()}
    stale = sum(table[row]["stale reads"] for row in NEVER_STALE)
    return Report(
        title=title,
        redis=site.description,
        table=table,
        notes=(
            f"Totals of {count} interleaved rounds of {SECONDS:g} s; the oldest read is a median. "
            "A read is stale if a newer write, with its first change to the cache, had returned "
            "before it began, and its age counts from then. The first four rows are cache-aside "
            "on redis-py; the rest use invalidating(). Each way to the database and back takes "
            f"{TRAVEL * 1000:g} ms on average, exponentially distributed, and there is no replica. "
            f"The double delete comes after the write and {SECOND_DELETE_AFTER * 1000:g} ms later. "
            "Rows are written often, to provoke races; that also cuts each stale spell short."
        ),
        checks=[
            no_errors(result.errors for results in rounds.values() for result in results),
            Check("no stale read from asynccache without max_staleness", f"{stale:,}", not stale),
        ],
        figures=scripts.figures(),
        rounds=rounds,
        draw=lambda axes: _draw(axes, table),
    )


def _summary(results: list[Round]) -> dict[str, float]:
    reads, stale = sum(result.reads for result in results), sum(result.stale for result in results)
    return {
        "reads": reads,
        "writes": sum(result.writes for result in results),
        "origin queries": sum(result.queries for result in results),
        "stale reads": stale,
        "per 1,000": 1000 * stale / reads,
        "oldest ms": median(result.longest_ms for result in results),
    }


def _draw(axes: "Axes", table: dict[str, dict[str, float]]) -> None:
    bars = axes.barh(list(table), [cells["per 1,000"] for cells in table.values()])
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.invert_yaxis()
    axes.set(xlabel="stale reads per 1,000")
