"""Keys that were written together expire together, unless their lifetimes are jittered."""

import itertools
import random
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from asynccache import Cache
from benchmarks.harness.options import Options
from benchmarks.harness.origin import LONG_TTL, NEW, OLD, Origin, Record
from benchmarks.harness.report import Report, announce, draw_origin_queries, no_errors
from benchmarks.harness.rounds import (
    busiest_second,
    interleave,
    median,
    medians_of,
    per_second,
    typical,
)
from benchmarks.harness.site import Address, open_site
from benchmarks.harness.slowlog import timing_scripts
from benchmarks.harness.traffic import Request, Traffic, flat_out, paced
from benchmarks.harness.workers import Worker, Workers

TOGETHER = "no jitter"
JITTERED = "jitter"
ROWS = (TOGETHER, JITTERED)

READ_EVERY = 0.5
STEP = 0.25


@dataclass(frozen=True)
class Round:
    write_seconds: float
    reloads: int
    busiest_second: int
    spread_seconds: float
    errors: Counter[str]
    origin_per_second: list[float]


class ExpiryWorker(Worker):
    def __init__(self, index: int, address: Address, options: Options) -> None:
        super().__init__(index, address, options)
        self.origin = Origin(options.origin_seconds)
        self.cache = Cache(address.url, namespace=address.namespace)
        self.rows = {
            TOGETHER: self._cached("together:{id}", jitter=0),
            JITTERED: self._cached("jittered:{id}", jitter=options.jitter),
        }

    def _cached(self, key: str, jitter: float) -> Request:
        def lifetime(value: Record) -> float:
            """Reloaded values outlast the round, so that it shows one wave."""
            return self.options.ttl if value["version"] == OLD else LONG_TTL

        @self.cache.cached(ttl=lifetime, jitter=jitter, key=key)
        async def product(id: int) -> Record:
            return await self.origin.query(id)

        return product

    async def write(self, row: str, ids: range) -> None:
        self.origin.version, self.origin.latency = OLD, 0
        await flat_out(self.rows[row], self.share(ids))
        self.origin.version, self.origin.latency = NEW, self.options.origin_seconds
        self.origin.reset()

    async def read(self, row: str, ids: range, seconds: float) -> tuple[Traffic, Sequence[float]]:
        mine = list(self.share(ids))
        random.Random(self.options.seed).shuffle(mine)
        traffic = await paced(
            self.rows[row],
            itertools.cycle(mine),
            rate=len(mine) / READ_EVERY,
            start=time.monotonic(),
            seconds=seconds,
        )
        return traffic, self.origin.queries

    async def aclose(self) -> None:
        await self.cache.aclose()


def run(options: Options) -> Report:
    keys, count = options.keys, options.rounds or 1
    title = (
        f"Mass expiry: {keys:,} keys written together with ttl={options.ttl:g}, "
        f"with jitter=0 and jitter={options.jitter:g}"
    )
    batches = (range(first, first + keys) for first in itertools.count(0, keys))
    with (
        open_site(options.redis_url) as site,
        timing_scripts(site, options) as scripts,
        Workers(ExpiryWorker, site.address, options) as pool,
    ):
        announce(title, site.description)

        def measure(row: str) -> Round:
            ids, start = next(batches), time.monotonic()
            pool.run(ExpiryWorker.write, row, ids)
            write_seconds = time.monotonic() - start
            seconds = options.ttl + 4 * READ_EVERY
            results = pool.run(ExpiryWorker.read, row, ids, seconds)
            reloads = sorted(instant - start for _, queries in results for instant in queries)
            return Round(
                write_seconds=write_seconds,
                reloads=len(reloads),
                busiest_second=busiest_second(reloads),
                spread_seconds=reloads[-1] - reloads[0] if reloads else 0.0,
                errors=sum((traffic.errors for traffic, _ in results), Counter[str]()),
                origin_per_second=per_second(reloads, STEP, write_seconds + seconds),
            )

        pool.run(ExpiryWorker.write, TOGETHER, range(-100 * options.processes, 0))  # Connect.
        rounds = interleave(ROWS, measure, rounds=count, seed=options.seed)

    table = {row: _summary(results) for row, results in rounds.items()}
    every_round = list(itertools.chain(*rounds.values()))
    window = options.ttl * options.jitter
    even = keys / max(1, window)
    times_even = table[JITTERED]["in the busiest second"] / even
    rates = {
        row: typical(results, lambda result: result.busiest_second).origin_per_second
        for row, results in rounds.items()
    }
    return Report(
        title=title,
        redis=site.description,
        table=table,
        notes=(
            f"{medians_of(count)}; errors are totals. Each key is read every "
            f"{READ_EVERY:g} s, by one of {options.processes} processes. That interval and the "
            "time taken to write the keys spread both rows a little."
        ),
        checks=[
            no_errors(result.errors for result in every_round),
        ],
        figures={
            "with jitter, the busiest second over an even spread": f"{times_even:.2f}",
            **scripts.figures(),
        },
        rounds=rounds,
        draw=lambda axes: draw_origin_queries(axes, rates, STEP, "the writes began"),
    )


def _summary(results: list[Round]) -> dict[str, float]:
    return {
        "written in s": median(result.write_seconds for result in results),
        "origin queries": median(result.reloads for result in results),
        "in the busiest second": median(result.busiest_second for result in results),
        "first to last s": median(result.spread_seconds for result in results),
        "errors": sum(result.errors.total() for result in results),
    }
