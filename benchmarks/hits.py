"""Redis hits a second in one process, from many tasks that each read a key of their own."""

import asyncio
import dataclasses
import gc
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import orjson
import redis.asyncio

from asynccache import Cache
from benchmarks.harness.options import Options
from benchmarks.harness.origin import LONG_TTL, RECORD_BYTES, Origin, Record, record
from benchmarks.harness.report import Check, Report, announce, no_errors
from benchmarks.harness.rounds import interleave, median, medians_of
from benchmarks.harness.site import Address, open_site
from benchmarks.harness.slowlog import timing_scripts
from benchmarks.harness.workers import Worker, Workers

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PLAIN = "redis-py GET + orjson.loads"
CACHED = "asynccache"
ROWS = (PLAIN, CACHED)

TASKS = 256
SECONDS = 0.5


@dataclass(frozen=True)
class Round:
    hits: int
    per_second: int
    loads: int
    errors: Counter[str]
    keys_read: int = 0


class HitsWorker(Worker):
    def __init__(self, index: int, address: Address, options: Options) -> None:
        super().__init__(index, address, options)
        self.origin = origin = Origin(latency=0)
        self.cache = Cache(address.url, namespace=address.namespace)
        self.client = client = redis.asyncio.Redis.from_url(address.url, max_connections=TASKS)
        self.prefix = prefix = f"{address.namespace}:plain:"

        async def plain(id: int) -> Record:
            value: Record = orjson.loads(await client.get(f"{prefix}{id}") or b"null")
            return value

        @self.cache.cached(ttl=LONG_TTL, key="product:{id}")
        async def cached(id: int) -> Record:
            return await origin.query(id)

        self.rows: dict[str, Callable[[int], Awaitable[Record]]] = {PLAIN: plain, CACHED: cached}

    async def fill(self) -> None:
        for id in range(TASKS):
            await self.client.set(f"{self.prefix}{id}", orjson.dumps(record(id)), ex=LONG_TTL)
            await self.rows[CACHED](id)

    async def read(self, row: str, seconds: float) -> Round:
        call, errors = self.rows[row], Counter[str]()

        async def reader(id: int) -> int:
            hits = 0
            while time.monotonic() < deadline:
                try:
                    if (await call(id))["id"] == id:
                        hits += 1
                    else:
                        errors["wrong value"] += 1
                except Exception as error:
                    errors[type(error).__name__] += 1
            return hits

        self.origin.reset()
        gc.collect()
        start = time.monotonic()
        deadline = start + seconds
        hits = sum(await asyncio.gather(*map(reader, range(TASKS))))
        per_second = round(hits / (time.monotonic() - start))
        return Round(hits, per_second, len(self.origin.queries), errors)

    async def aclose(self) -> None:
        await self.client.aclose()
        await self.cache.aclose()


def run(options: Options) -> Report:
    count, alone = options.rounds or 7, dataclasses.replace(options, processes=1)
    title = (
        f"Redis hits: {TASKS} tasks in one process on different keys, {RECORD_BYTES}-byte records"
    )
    with (
        open_site(options.redis_url) as site,
        timing_scripts(site, options) as scripts,
        Workers(HitsWorker, site.address, alone) as pool,
    ):
        announce(title, site.description)

        def measure(row: str) -> Round:
            before = site.keys_read()
            (result,) = pool.run(HitsWorker.read, row, SECONDS)
            return dataclasses.replace(result, keys_read=site.keys_read() - before)

        pool.run(HitsWorker.fill)
        for row in ROWS:
            pool.run(HitsWorker.read, row, SECONDS / 2)
        rounds = interleave(ROWS, measure, rounds=count, seed=options.seed)

    speeds = {row: [result.per_second for result in results] for row, results in rounds.items()}
    speed_up = median(speeds[CACHED]) / max(1, median(speeds[PLAIN]))
    hits = sum(result.hits for result in rounds[CACHED])
    loads = sum(result.loads for result in rounds[CACHED])
    keys_read = sum(result.keys_read for result in rounds[CACHED])
    return Report(
        title=title,
        redis=site.description,
        table={
            row: {"hits a second": median(values), "slowest": min(values), "fastest": max(values)}
            for row, values in speeds.items()
        },
        notes=(
            f"{medians_of(count)} of {SECONDS:g} s. redis-py has its default "
            "settings, hiredis and a warm connection for each task. asynccache has no local tier."
        ),
        checks=[
            no_errors(result.errors for results in rounds.values() for result in results),
            Check(
                "every call is a hit that Redis served",
                f"{hits:,} calls, {keys_read:,} keys read on the server, {loads:,} loads",
                loads == 0 and keys_read >= hits,
            ),
        ],
        figures={
            "times redis-py's rate": f"{speed_up:.1f}",
            **scripts.figures(),
        },
        rounds=rounds,
        draw=lambda axes: _draw(axes, speeds),
    )


def _draw(axes: "Axes", speeds: Mapping[str, list[int]]) -> None:
    for row, values in speeds.items():
        axes.barh(row, median(values), height=0.5)
        axes.plot(values, [row] * len(values), "k|", markersize=12)
    axes.set_xlabel("hits a second: the median, and a mark for each round")
    axes.xaxis.set_major_formatter("{x:,.0f}")
