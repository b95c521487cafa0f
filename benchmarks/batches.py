"""Many ids in one call, which must stall neither the event loop nor Redis."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from asynccache import Cache
from benchmarks.harness.options import Options
from benchmarks.harness.origin import LONG_TTL, Record, record
from benchmarks.harness.report import Check, Report, announce, no_errors
from benchmarks.harness.rounds import interleave, median, medians_of, percentile
from benchmarks.harness.site import open_site
from benchmarks.harness.slowlog import timing_scripts
from benchmarks.harness.workers import Worker, Workers

if TYPE_CHECKING:
    from matplotlib.axes import Axes

GATHER, BATCH, HUGE = "gather over cached", "cached_many", "cached_many, ten times the ids"
STATES = ("cold", "warm")


@dataclass(frozen=True)
class Round:
    ms: float
    queries: int
    stall_ms: float
    read_median_ms: float
    read_longest_ms: float
    errors: Counter[str]


class BatchWorker(Worker):
    async def measure(self, way: str) -> dict[str, Round]:
        self.cache = cache = Cache(self.address.url, namespace=self.address.namespace)
        self.queries = 0

        async def query(ids: list[int]) -> dict[int, Record]:
            self.queries += 1
            await asyncio.sleep(self.options.origin_seconds)
            return {id: table[id] for id in ids}

        @cache.cached(LONG_TTL, key="product:{id}", tags=["products"])
        async def one(id: int) -> Record:
            return (await query([id]))[id]

        async def gather(ids: list[int]) -> dict[int, Record]:
            return dict(zip(ids, await asyncio.gather(*map(one, ids)), strict=True))

        many = cache.cached_many(LONG_TTL, over="ids", key="product:{ids}", tags=["products"])
        call = gather if way == GATHER else many(query)
        table = {id: record(id) for id in range(-1, self.options.keys * (10 if way == HUGE else 1))}
        await call([-1])
        del table[-1]
        return {state: await self._time(call, table, lambda: one(-1)) for state in STATES}

    async def _time(
        self,
        call: Callable[[list[int]], Awaitable[dict[int, Record]]],
        table: dict[int, Record],
        small_read: Callable[[], Awaitable[object]],
    ) -> Round:
        turns: list[float] = []
        reads: list[float] = []
        done = False

        async def repeat(step: Callable[[], Awaitable[object]], into: list[float]) -> None:
            while not done:
                began = time.perf_counter()
                await step()
                into.append((time.perf_counter() - began) * 1000)

        self.queries = 0
        async with asyncio.TaskGroup() as group:
            group.create_task(repeat(lambda: asyncio.sleep(0), turns))
            group.create_task(repeat(small_read, reads))
            await asyncio.sleep(0)
            began = time.perf_counter()
            found = await call(list(table))
            ms, done = (time.perf_counter() - began) * 1000, True
        errors = Counter(["wrong result"] if found != table else [])
        reads.sort()
        return Round(ms, self.queries, max(turns), percentile(reads, 50), reads[-1], errors)

    async def aclose(self) -> None:
        await self.cache.aclose()


def run(options: Options) -> Report:
    count = options.rounds or 3
    title = f"Batches: {options.keys:,} ids in one call"
    with open_site(options.redis_url) as site, timing_scripts(site, options) as scripts:
        announce(title, site.description)

        def measure(way: str) -> dict[str, Round]:
            with Workers(BatchWorker, site.address, replace(options, processes=1)) as pool:
                (results,) = pool.run(BatchWorker.measure, way)
            site.clean()
            return results

        measured = interleave((GATHER, BATCH, HUGE), measure, rounds=count, seed=options.seed)

    rounds = {
        f"{way}, {state}": [results[state] for results in measured[way]]
        for way in measured
        for state in STATES
    }
    table = {row: _summary(results) for row, results in rounds.items()}
    batches = measured[BATCH] + measured[HUGE]
    queries = {tuple(results[state].queries for state in STATES) for results in batches}
    growth = table[f"{HUGE}, cold"]["ms"] / table[f"{BATCH}, cold"]["ms"]
    return Report(
        title=title,
        redis=site.description,
        table=table,
        notes=(
            f"{medians_of(count)}, in one process, with a {options.origin_ms:g} "
            "ms origin. The stall is the longest turn of the event loop, garbage collection "
            "included. Meanwhile another task reads one cached entry again and again."
        ),
        checks=[
            no_errors(result.errors for results in rounds.values() for result in results),
            Check(
                "cached_many makes one query when cold, and none when warm",
                "; ".join(f"{cold} and {warm}" for cold, warm in sorted(queries)),
                queries == {(1, 0)},
            ),
        ],
        figures={
            "ten times the missing ids, times the time": f"{growth:.1f}",
            **scripts.figures(),
        },
        rounds=rounds,
        draw=lambda axes: _draw(axes, table),
    )


def _summary(results: list[Round]) -> dict[str, float]:
    return {
        "ms": median(result.ms for result in results),
        "origin queries": median(result.queries for result in results),
        "longest stall ms": median(result.stall_ms for result in results),
        "small read: median ms": median(result.read_median_ms for result in results),
        "longest ms": median(result.read_longest_ms for result in results),
    }


def _draw(axes: "Axes", table: dict[str, dict[str, float]]) -> None:
    bars = axes.barh(list(table), [cells["longest stall ms"] for cells in table.values()])
    axes.bar_label(bars, fmt="%.0f", padding=3)
    axes.invert_yaxis()
    axes.set(xlabel="longest stall of the event loop, in ms")
