"""Misses and batches, beside the same work written by hand on redis-py with no protection."""

import itertools
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import orjson
import redis.asyncio

from asynccache import Cache
from benchmarks.harness.options import Options
from benchmarks.harness.origin import LONG_TTL, Record, record
from benchmarks.harness.pace import calls_a_second
from benchmarks.harness.report import Report, announce
from benchmarks.harness.rounds import median, medians_of, progress, with_spread
from benchmarks.harness.site import Address, open_site
from benchmarks.harness.workers import Worker, Workers

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PLAIN, CACHED = WAYS = "redis-py", "asynccache"
TASKS, KEYS, BATCHES, SECONDS = 256, 1_000, 10, 0.25

MISSES, LONE_MISSES = f"a miss, among {TASKS} tasks", "a miss, one at a time"
SET, GET, COLD, WARM = (
    f"{KEYS:,} keys: {work}"
    for work in ("set_many", "get_many", "cached_many, missing", "cached_many, cached")
)

Round = dict[str, dict[str, float]]
"""Microseconds, by way and then by kind of work."""


class OverheadWorker(Worker):
    def __init__(self, index: int, address: Address, options: Options) -> None:
        super().__init__(index, address, options)
        self.records = [record(id) for id in range(KEYS)]
        self.ids = itertools.count()
        self.prefix = f"{address.namespace}:plain:"
        self.client = redis.asyncio.Redis.from_url(
            address.url, max_connections=TASKS, socket_timeout=None
        )
        self.cache = cache = Cache(address.url, namespace=address.namespace)

        @cache.cached(LONG_TTL, key="one:{id}")
        async def one(id: int) -> Record:
            return self.records[id % KEYS]

        @cache.cached_many(LONG_TTL, over="ids", key="many:{ids}")
        async def many(ids: list[int]) -> dict[int, Record]:
            return {id: self.records[id % KEYS] for id in ids}

        self.ways = {
            PLAIN: (self.get_then_set, self.read_through, self.pipeline, self.mget),
            CACHED: (one, many, lambda items: cache.set_many(items, ttl=LONG_TTL), cache.get_many),
        }

    async def get_then_set(self, id: int) -> Record:
        if data := await self.client.get(key := f"{self.prefix}{id}"):
            return orjson.loads(data)
        await self.client.set(key, orjson.dumps(value := self.records[id % KEYS]), ex=LONG_TTL)
        return value

    async def mget(self, keys: list) -> dict:
        found = await self.client.mget([f"{self.prefix}{key}" for key in keys])
        return {key: orjson.loads(data) for key, data in zip(keys, found, strict=True) if data}

    async def pipeline(self, items: dict) -> bool:
        pipeline = self.client.pipeline(transaction=False)
        for key, value in items.items():
            pipeline.set(f"{self.prefix}{key}", orjson.dumps(value), ex=LONG_TTL)
        return all(await pipeline.execute())

    async def read_through(self, ids: list[int]) -> dict[int, Record]:
        found = await self.mget(ids)
        if len(found) < len(ids):
            loaded = {id: self.records[id % KEYS] for id in ids if id not in found}
            await self.pipeline(loaded)
            found |= loaded
        return found

    async def measure(self, ways: Sequence[str]) -> Round:
        """The ways take turns at each kind of work, so that both meet the same machine."""
        times: dict[str, dict[str, list[float]]] = {way: defaultdict(list) for way in ways}
        for (work, tasks), way in itertools.product([(MISSES, TASKS), (LONE_MISSES, 1)], ways):
            rate, _ = await calls_a_second(self.ways[way][0], self.ids, tasks, SECONDS)
            times[way][work].append(1e6 / rate)
        for way in [*ways] * BATCHES:
            _, many, set_many, get_many = self.ways[way]
            rows = {id: self.records[id % KEYS] for id in itertools.islice(self.ids, KEYS)}
            items = {f"item:{id}": value for id, value in rows.items()}
            for work, call, right in [
                (SET, set_many(items), True),
                (GET, get_many(list(items)), items),
                (COLD, many(list(rows)), rows),
                (WARM, many(list(rows)), rows),
            ]:
                began = time.perf_counter()
                result = await call
                times[way][work].append((time.perf_counter() - began) * 1e6)
                if result != right:
                    raise ValueError(f"{way} gave a wrong result for {work}")
        return {way: {work: median(it) for work, it in times[way].items()} for way in ways}

    async def aclose(self) -> None:
        await self.cache.aclose()
        await self.client.aclose()


def run(options: Options) -> Report:
    title, count = "Misses and batches, beside redis-py", options.rounds or 5
    with (
        open_site(options.redis_url) as site,
        Workers(OverheadWorker, site.address, replace(options, processes=1)) as pool,
    ):
        announce(title, site.description)

        rounds = []
        for number in range(count + 1):
            progress(f"round {number} of {count}" if number else "opening connections")
            rounds += pool.run(OverheadWorker.measure, WAYS[:: (-1) ** number])
            site.clean()
        del rounds[0]

    ratios = {
        work: median(each[CACHED][work] / each[PLAIN][work] for each in rounds)
        for work in rounds[0][PLAIN]
    }
    return Report(
        title=title,
        redis=site.description,
        table={
            work: {f"{way}, µs": with_spread([it[way][work] for it in rounds]) for way in WAYS}
            | {"times the time": f"{ratio:.2f}"}
            for work, ratio in ratios.items()
        },
        notes=(
            f"{medians_of(count)} in one process, with half the range. Keys are "
            "new, and the loader costs nothing. redis-py does GET and then SET for a miss, MGET "
            f"and a pipeline for a batch, and has a connection for each of the {TASKS} tasks. A "
            f"round's figure for a batch is the median of {BATCHES}. The last column is the median "
            "of the rounds' own ratios."
        ),
        checks=[],
        rounds={"microseconds": rounds},
        draw=lambda axes: _draw(axes, ratios),
    )


def _draw(axes: "Axes", ratios: Mapping[str, float]) -> None:
    axes.bar_label(axes.barh(list(ratios), list(ratios.values())), fmt="%.2f", padding=3)
    axes.axvline(1, color="grey")
    axes.invert_yaxis()
    axes.set_xlabel("times redis-py's time")
