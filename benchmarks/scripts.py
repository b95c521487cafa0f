"""Read-and-write pairs as single commands, as pipelines, as a transaction and as one script."""

import asyncio
import dataclasses
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING

import redis.asyncio

from asynccache import Cache
from benchmarks.harness.options import Options
from benchmarks.harness.report import Check, Report, announce
from benchmarks.harness.rounds import interleave, median, medians_of
from benchmarks.harness.site import Address, open_site
from benchmarks.harness.slowlog import timing_scripts
from benchmarks.harness.workers import Worker, Workers

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SINGLE = "single commands"
PIPELINE = "pipeline"
TRANSACTION = "WATCH, MULTI/EXEC"
SCRIPT = "one script"
OURS = "cache.incr, gathered"
ROWS = (SINGLE, PIPELINE, TRANSACTION, SCRIPT, OURS)

PAIRS = 100
REPEATS = 20
TTL = 3600

_ADD_ONE_TO_EACH = """
for _, key in ipairs(KEYS) do
  redis.call('SET', key, (redis.call('GET', key) or 0) + 1)
end
"""


class ScriptWorker(Worker):
    """Each row adds one to each of its keys, so every write depends on a read."""

    def __init__(self, index: int, address: Address, options: Options) -> None:
        super().__init__(index, address, options)
        self.cache = Cache(address.url, namespace=address.namespace)
        self.client = redis.asyncio.Redis.from_url(address.url)
        self.script = self.client.register_script(_ADD_ONE_TO_EACH)
        self.keys = {
            row: [f"{address.namespace}:{number}:{key}" for key in range(PAIRS)]
            for number, row in enumerate(ROWS)
        }
        self.rows: dict[str, Callable[[list[str]], Awaitable[object]]] = {
            SINGLE: self.one_by_one,
            PIPELINE: self.pipelined,
            TRANSACTION: self.in_a_transaction,
            SCRIPT: self.script,
            OURS: lambda keys: asyncio.gather(*(self.cache.incr(key, ttl=TTL) for key in keys)),
        }

    async def one_by_one(self, keys: list[str]) -> None:
        for key in keys:
            await self.client.set(key, int(await self.client.get(key) or 0) + 1)

    async def pipelined(self, keys: list[str]) -> None:
        async with self.client.pipeline(transaction=False) as pipeline:
            for key in keys:
                pipeline.get(key)
            for key, value in zip(keys, await pipeline.execute(), strict=True):
                pipeline.set(key, int(value or 0) + 1)
            await pipeline.execute()

    async def in_a_transaction(self, keys: list[str]) -> None:
        async with self.client.pipeline() as transaction:
            await transaction.watch(*keys)
            values = await transaction.mget(keys)
            transaction.multi()  # type: ignore[no-untyped-call]
            for key, value in zip(keys, values, strict=True):
                transaction.set(key, int(value or 0) + 1)
            await transaction.execute()

    async def measure(self, row: str) -> float:
        """Milliseconds for all the pairs."""
        times = []
        for _ in range(REPEATS):
            start = time.perf_counter()
            await self.rows[row](self.keys[row])
            times.append((time.perf_counter() - start) * 1000)
        return median(times)

    async def totals(self) -> list[int]:
        ours = await self.cache.get_many(self.keys[OURS])
        others = [key for row in ROWS if row != OURS for key in self.keys[row]]
        values = [*map(ours.get, self.keys[OURS]), *await self.client.mget(others)]
        return [int(value or 0) for value in values]

    async def aclose(self) -> None:
        await self.client.aclose()
        await self.cache.aclose()


def run(options: Options) -> Report:
    count, alone = options.rounds or 3, dataclasses.replace(options, processes=1)
    title = f"Scripts: {PAIRS} pairs of a read and a write that depends on it"
    with (
        open_site(options.redis_url) as site,
        timing_scripts(site, options) as scripts,
        Workers(ScriptWorker, site.address, alone) as pool,
    ):
        announce(title, site.description)

        def measure(row: str) -> float:
            return pool.run(ScriptWorker.measure, row)[0]

        rounds = interleave(ROWS, measure, rounds=count, seed=options.seed)
        (totals,) = pool.run(ScriptWorker.totals)

    times = {row: median(results) for row, results in rounds.items()}
    wrong = sum(total != count * REPEATS for total in totals)
    return Report(
        title=title,
        redis=site.description,
        table={
            row: {"ms": ms, "pairs a second": round(PAIRS / ms * 1000)} for row, ms in times.items()
        },
        notes=(
            f"{medians_of(count)} of {REPEATS} repeats, from one task. Single "
            f"commands take {2 * PAIRS} round trips, the pipeline two and the transaction three, "
            "and the script one. Only the transaction and the script are atomic. The first four "
            "rows use redis-py. The last makes separate calls, each atomic for its key, which "
            "also check the entry's tags, revoke its load and tell local tiers."
        ),
        checks=[
            Check("every counter is exact", f"{wrong:,} wrong", not wrong),
        ],
        figures=scripts.figures(),
        rounds=rounds,
        draw=lambda axes: _draw(axes, times),
    )


def _draw(axes: "Axes", times: Mapping[str, float]) -> None:
    axes.bar_label(axes.barh(list(times), list(times.values()), height=0.5), fmt=" %.1f")
    axes.invert_yaxis()
    axes.set_xlabel(f"milliseconds for {PAIRS} pairs")
