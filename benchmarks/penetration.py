"""Most queries are for ids that do not exist, which an ordinary cache passes to the origin."""

import asyncio
import itertools
import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from asynccache import Cache
from benchmarks.harness.options import Options
from benchmarks.harness.origin import Origin, Record
from benchmarks.harness.report import Report, announce, draw_origin_queries, no_errors
from benchmarks.harness.rounds import interleave, median, medians_of, per_second, typical
from benchmarks.harness.site import open_site
from benchmarks.harness.slowlog import timing_scripts
from benchmarks.harness.traffic import SKEW, flat_out, skewed
from benchmarks.harness.workers import Worker, Workers, seconds_until, soon

UNPROTECTED = "no protection"
NULLS = "null caching"
FILTER = "Bloom filter"
ROWS = (UNPROTECTED, NULLS, FILTER)

INVALID_SHARE = 0.8
DEAD_LINKS = 1_000
ORIGIN_SECONDS = 0.001
TTL = 24 * 3600
ERROR_RATE = 0.001
STEP = 0.25


@dataclass(frozen=True)
class Outcome:
    """What one worker saw. The counters are by kind of id."""

    asked: Counter[str]
    queried: Counter[str]
    queries: Sequence[float]
    errors: Counter[str]
    end: float


@dataclass(frozen=True)
class Round:
    asked: Counter[str]
    queried: Counter[str]
    errors: Counter[str]
    seconds: float
    bytes_before: int
    bytes_after: int
    origin_per_second: list[float]


class PenetrationWorker(Worker):
    """Valid ids come first, then the dead links, then ids that are asked for only once."""

    async def prepare(self, row: str) -> None:
        self.origin, self.queried = Origin(ORIGIN_SECONDS), Counter[str]()
        self.cache = cache = Cache(self.address.url, namespace=self.address.namespace)
        exists = None
        if row == FILTER:
            valid = self.options.valid_ids
            bloom = cache.bloom("products", capacity=valid, error_rate=ERROR_RATE)
            if self.index == 0:
                await bloom.rebuild(range(valid))

            async def exists(id: int) -> bool:
                return await bloom.might_contain(id)

        none_ttl = TTL if row == NULLS else 0

        @cache.cached(ttl=TTL, none_ttl=none_ttl, exists=exists, key="product:{id}")
        async def product(id: int) -> Record | None:
            self.queried[kind := self._kind(id)] += 1
            value = await self.origin.query(id)
            return value if kind == "valid" else None

        self.product = product
        self.ids = self._ids(random.Random(f"{self.options.seed}/{self.index}"))
        await cache.get("connect")

    def _kind(self, id: int) -> str:
        beyond = id - self.options.valid_ids
        return "valid" if beyond < 0 else "dead link" if beyond < DEAD_LINKS else "one-off"

    def _ids(self, rng: random.Random) -> Iterator[int]:
        count = self.options.valid_ids
        valid = skewed(count, rng)
        one_off = itertools.count(count + DEAD_LINKS + self.index, self.options.processes)

        def draw() -> int:
            if rng.random() >= INVALID_SHARE:
                return next(valid)
            return count + rng.randrange(DEAD_LINKS) if rng.random() < 0.5 else next(one_off)

        return (draw() for _ in self.share(range(self.options.queries)))

    async def ask(self, start: float) -> Outcome:
        asked, errors = Counter[str](), Counter[str]()

        async def request(id: int) -> None:
            asked[kind := self._kind(id)] += 1
            try:
                value = await self.product(id)
                if (value and value["id"]) != (id if kind == "valid" else None):
                    errors["wrong value"] += 1
            except Exception as error:
                errors[type(error).__name__] += 1

        await asyncio.sleep(seconds_until(start))
        await flat_out(request, self.ids)
        return Outcome(asked, self.queried, self.origin.queries, errors, time.monotonic())

    async def aclose(self) -> None:
        await self.cache.aclose()


def run(options: Options) -> Report:
    count = options.rounds or 1
    title = (
        f"Penetration: {options.queries:,} queries, {INVALID_SHARE:.0%} of them for ids that are "
        f"not among the {options.valid_ids:,} valid ones"
    )
    limit = 300 + (options.queries + options.valid_ids) / 1000
    with open_site(options.redis_url) as site, timing_scripts(site, options) as scripts:
        announce(title, site.description)

        def measure(row: str) -> Round:
            with Workers(PenetrationWorker, site.address, options, limit=limit) as pool:
                pool.run(PenetrationWorker.prepare, row)
                bytes_before = site.memory()
                start = soon()
                outcomes = pool.run(PenetrationWorker.ask, start)
            bytes_after = site.memory()
            site.clean()
            seconds = max(outcome.end for outcome in outcomes) - start
            queries = (instant - start for outcome in outcomes for instant in outcome.queries)
            return Round(
                asked=sum((outcome.asked for outcome in outcomes), Counter[str]()),
                queried=sum((outcome.queried for outcome in outcomes), Counter[str]()),
                errors=sum((outcome.errors for outcome in outcomes), Counter[str]()),
                seconds=seconds,
                bytes_before=bytes_before,
                bytes_after=bytes_after,
                origin_per_second=per_second(queries, STEP, seconds),
            )

        rounds = interleave(ROWS, measure, rounds=count, seed=options.seed)

    shown = {
        row: typical(results, lambda result: result.queried.total())
        for row, results in rounds.items()
    }
    rates = {row: result.origin_per_second for row, result in shown.items()}
    size = max(result.bytes_before for result in rounds[FILTER])
    passed, tried = shown[FILTER].queried["one-off"], shown[FILTER].asked["one-off"]
    return Report(
        title=title,
        redis=site.description,
        table={row: _summary(results) for row, results in rounds.items()},
        notes=(
            f"{medians_of(count)}; errors are totals. Every row is asynccache, "
            f"starts empty and gets the same queries as fast as {options.processes} processes can "
            f"make them, with a {ORIGIN_SECONDS * 1000:g} ms origin. Valid ids follow Zipf's law "
            f"with exponent {SKEW}. Half the invalid queries repeat {DEAD_LINKS:,} dead links, "
            "which null caching can absorb; the other half never repeat. Only the null caching "
            "row stores None, and nothing expires. Memory is MEMORY USAGE over the row's keys at "
            "the end, cached records included."
        ),
        checks=[
            no_errors(result.errors for results in rounds.values() for result in results),
        ],
        figures={
            "the filter's size": f"{size / 1e6:.3g} MB",
            f"false positives, with error_rate={ERROR_RATE}": (
                f"{passed / tried:.3%} ({passed:,} of {tried:,} distinct ids)"
            ),
            **scripts.figures(),
        },
        rounds=rounds,
        draw=lambda axes: draw_origin_queries(axes, rates, STEP, "the queries began"),
    )


def _summary(results: list[Round]) -> dict[str, float]:
    return {
        "origin queries": median(result.queried.total() for result in results),
        "for invalid ids": median(
            result.queried.total() - result.queried["valid"] for result in results
        ),
        "Redis MB": median(result.bytes_after / 1e6 for result in results),
        "seconds": median(result.seconds for result in results),
        "errors": sum(result.errors.total() for result in results),
    }
