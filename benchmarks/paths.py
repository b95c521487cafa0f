"""What hits and misses cost under other conditions, here and on Redis, and who holds up whom."""

import asyncio
import dataclasses
import itertools
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import uvloop

from asynccache import Cache, depends_on
from benchmarks.harness.delay import delayed
from benchmarks.harness.options import Options
from benchmarks.harness.origin import LONG_TTL, Product, Record, record
from benchmarks.harness.pace import calls_a_second
from benchmarks.harness.report import Report, announce
from benchmarks.harness.rounds import interleave, median, with_spread
from benchmarks.harness.site import Address
from benchmarks.harness.slowlog import ScriptTimes
from benchmarks.harness.workers import Worker, Workers
from tests.support.servers import RedisServer, start_redis
from tests.support.topologies import start_cluster

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TASKS = 256
SECONDS = 0.25
HUGE = 10 * 2**20
BATCH = 10_000

PLAIN, MODEL, TAGGED, LARGE = "250-byte dict", "pydantic model", "two tags", "100 KB value"
UVLOOP, CLUSTER, DELAYED = "uvloop", "Cluster, 3 shards", "1 ms network delay"
DEPENDENT = "20 dependencies"
ROWS = (PLAIN, MODEL, TAGGED, DEPENDENT, LARGE, UVLOOP, CLUSTER, DELAYED)
MANY, SINGLE, MISSES = "hits, 256 tasks", "hits, 1 task", "misses, 256 tasks"
LONE_MISSES = "misses, 1 task"


@dataclass(frozen=True)
class Figure:
    per_second: int
    redis_microseconds: float


class PathWorker(Worker):
    async def set_up(self, row: str) -> None:
        self.cache = cache = Cache(self.address.url, namespace=self.address.namespace)
        plain = record(1) | ({"description": "x" * 100_000} if row == LARGE else {})
        model = Product(**plain)

        async def as_dict(id: int) -> Record:
            return plain

        async def dependent(id: int) -> Record:
            depends_on(*(f"part:{id}:{part}" for part in range(20)))
            return plain

        async def as_model(id: int) -> Product:
            return model

        tags = ["products", "seller:{id}"] if row == TAGGED else []
        decorate = cache.cached(LONG_TTL, key="product:{id}", tags=tags)
        self.call = decorate({MODEL: as_model, DEPENDENT: dependent}.get(row, as_dict))
        self.new_ids = itertools.count(TASKS)
        await asyncio.gather(*map(self.call, range(TASKS)))
        await calls_a_second(self.call, itertools.cycle(range(TASKS)), TASKS, SECONDS / 2)

    async def pace(self, work: str) -> tuple[int, int]:
        ids = self.new_ids if work in (MISSES, LONE_MISSES) else itertools.cycle(range(TASKS))
        tasks = TASKS if work in (MANY, MISSES) else 1
        return await calls_a_second(self.call, ids, tasks, SECONDS)

    async def longest_waits(self) -> dict[str, float]:
        """The slowest of the small reads that run beside one large one, in milliseconds."""
        cache, keys = self.cache, [f"part:{number}" for number in range(BATCH)]
        await cache.set("huge", "x" * HUGE, ttl=LONG_TTL)
        await cache.set_many(dict.fromkeys(keys, record(1)), ttl=LONG_TTL)
        waits = {}
        for name, work in [
            (f"a {HUGE >> 20} MiB value", cache.get("huge")),
            (f"{BATCH:,} keys", cache.get_many(keys)),
        ]:
            large, longest = asyncio.ensure_future(work), 0.0
            while not large.done():
                began = time.monotonic()
                await self.call(0)
                longest = max(longest, time.monotonic() - began)
            waits[name] = longest * 1000
        return waits

    async def aclose(self) -> None:
        await self.cache.aclose()


class UvloopWorker(PathWorker):
    loop_factory = staticmethod(uvloop.new_event_loop)


def _cpu_seconds(servers: list[RedisServer]) -> float:
    infos: list[Any] = [server.client().info("cpu") for server in servers]
    return sum(info["used_cpu_sys"] + info["used_cpu_user"] for info in infos)


def run(options: Options) -> Report:
    title, count = "Hits and misses under other conditions", options.rounds or 3
    alone, waits = dataclasses.replace(options, processes=1), []
    with ExitStack() as stack:
        server = stack.enter_context(start_redis())
        cluster = stack.enter_context(start_cluster())
        urls = {CLUSTER: cluster.url, DELAYED: stack.enter_context(delayed(server.port, 0.001))}
        (scripts := ScriptTimes(server.url)).arm()
        announce(title, server.description)

        def measure(row: str) -> dict[str, Figure]:
            servers, figures = cluster.servers if row == CLUSTER else [server], {}
            kind = UvloopWorker if row == UVLOOP else PathWorker
            with Workers(kind, Address(urls.get(row, server.url)), alone) as pool:
                pool.run(PathWorker.set_up, row)
                for work in (MANY, SINGLE, MISSES, LONE_MISSES):
                    before = _cpu_seconds(servers)
                    ((per_second, calls),) = pool.run(PathWorker.pace, work)
                    spent = (_cpu_seconds(servers) - before) / calls * 1e6
                    figures[work] = Figure(per_second, round(spent, 2))
                if row == PLAIN:
                    waits.extend(pool.run(PathWorker.longest_waits))
            for each in servers:  # They are this benchmark's own.
                each.client().flushall()
            return figures

        rounds = interleave(ROWS, measure, rounds=count, seed=options.seed)
        scripts.collect()

    costs = "; ".join(
        f"{work}: {median(figures[work].redis_microseconds for figures in rounds[PLAIN]):.1f}"
        for work in rounds[PLAIN][0]
    )
    held_up = "; ".join(f"beside {n}: {median(w[n] for w in waits):.1f} ms" for n in waits[0])
    return Report(
        title=title,
        redis=server.description,
        table={
            row: {work: with_spread([r[work].per_second for r in results]) for work in results[0]}
            for row, results in rounds.items()
        },
        notes=(
            f"Calls a second in one fresh process: medians of {count} interleaved rounds, with "
            "half the range. Each row changes one thing from the first. Redis's CPU time for a "
            f"call of the first row, in microseconds, is {costs}. The longest wait of a small read "
            f"is {held_up}."
        ),
        checks=[],
        figures=scripts.figures(),
        rounds={**rounds, "longest waits, ms": waits},
        draw=lambda axes: _draw(axes, rounds),
    )


def _draw(axes: "Axes", rounds: Mapping[str, list[dict[str, Figure]]]) -> None:
    for row, results in rounds.items():
        axes.barh(row, median(figures[MANY].per_second for figures in results), color="C0")
    axes.invert_yaxis()
    axes.set_xlabel(f"{MANY}, a second")
    axes.xaxis.set_major_formatter("{x:,.0f}")
