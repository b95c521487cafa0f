"""Redis is killed under a steady, skewed load, and later comes back empty."""

import gc
import itertools
import logging
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from asynccache import Cache, LocalTier
from benchmarks.harness.options import Options
from benchmarks.harness.origin import LONG_TTL, Origin, Record
from benchmarks.harness.report import Check, Report, announce, draw_origin_queries, no_errors
from benchmarks.harness.rounds import (
    interleave,
    median,
    medians_of,
    per_second,
    percentile,
    typical,
)
from benchmarks.harness.site import Address
from benchmarks.harness.textbook import Textbook
from benchmarks.harness.tier import until_local
from benchmarks.harness.traffic import SKEW, Traffic, flat_out, paced, skewed
from benchmarks.harness.workers import Worker, Workers, seconds_until, soon
from tests.support.servers import describe_redis, start_redis

if TYPE_CHECKING:
    from matplotlib.axes import Axes

UNPROTECTED = "no protection"
LOCAL = "local tier"
FALLBACK = "breaker with fallback"
ROWS = (UNPROTECTED, LOCAL, FALLBACK)

BEFORE, AFTER = 2.0, 5.0
STEP = 0.25
LOCAL_SHARE = 0.25
MAX_STALENESS = 120


@dataclass(frozen=True)
class Outcome:
    """What one worker saw."""

    traffic: Traffic
    queries: Sequence[float]
    fallbacks: int


@dataclass(frozen=True)
class Round:
    killed_at: float
    restarted_at: float
    requests_while_down: int
    queries_while_down: int
    fallbacks: int
    p99_ms: float
    errors: Counter[str]
    origin_per_second: list[float]

    @property
    def origin_percent(self) -> float:
        return 100 * self.queries_while_down / max(1, self.requests_while_down)


class OutageWorker(Worker):
    """Serves one row for one round, since the round leaves its breaker and tier changed."""

    async def warm_up(self, row: str) -> None:
        logging.getLogger("asynccache").setLevel(logging.ERROR)  # The outage is no news here.
        keys = self.options.keys
        self.origin = Origin(latency=0)
        self.fallbacks = 0
        self.ids = skewed(keys, random.Random(f"{self.options.seed}/{self.index}"))
        self.get, self.close = self._build(row)
        await flat_out(self.get, self.share(range(keys)))

    async def fill_local_tier(self, row: str) -> None:
        # Every row draws these ids, so that all go on to measure the same ones.
        ids = list(itertools.islice(self.ids, 2 * self.options.keys))
        if row == LOCAL:
            await until_local(self.cache, lambda: self.get(0))
            await flat_out(self.get, ids)
        gc.collect()

    def _build(
        self, row: str
    ) -> tuple[Callable[[int], Awaitable[Record]], Callable[[], Awaitable[None]]]:
        url, namespace = self.address.url, self.address.namespace
        if row == UNPROTECTED:
            textbook = Textbook(self.address, self.origin)
            return textbook.cache_aside_or_origin, textbook.aclose
        if row == LOCAL:
            entries = round(self.options.keys * LOCAL_SHARE)
            tier = LocalTier(max_entries=entries, max_staleness=MAX_STALENESS)
            cache, fallback = Cache(url, namespace=namespace, local=tier), None
        else:
            cache, fallback = Cache(url, namespace=namespace, outage_loads=0), self._placeholder

        @cache.cached(ttl=LONG_TTL, key="product:{id}", fallback=fallback)
        async def product(id: int) -> Record:
            return await self.origin.query(id)

        self.cache = cache
        return product, cache.aclose

    def _placeholder(self, id: int) -> Record:
        self.fallbacks += 1
        return {"id": id, "unavailable": True}

    async def serve(self, start: float, seconds: float) -> Outcome:
        async def request(id: int) -> None:
            if (await self.get(id))["id"] != id:
                raise ValueError("wrong value")

        self.origin.latency, self.fallbacks = self.options.origin_seconds, 0
        self.origin.reset()
        rate = self.options.rate / self.options.processes
        traffic = await paced(request, self.ids, rate=rate, start=start, seconds=seconds)
        return Outcome(traffic, self.origin.queries, self.fallbacks)

    async def aclose(self) -> None:
        await self.close()


def measure(row: str, options: Options) -> Round:
    seconds = BEFORE + options.down_for + AFTER
    with start_redis() as server, Workers(OutageWorker, Address(server.url), options) as pool:
        pool.run(OutageWorker.warm_up, row)
        pool.run(OutageWorker.fill_local_tier, row)
        start = soon()
        finish = pool.start(OutageWorker.serve, start, seconds)
        time.sleep(seconds_until(start + BEFORE))
        server.kill()
        killed = time.monotonic()
        time.sleep(options.down_for)
        restarted = time.monotonic()
        server.restart()
        outcomes = finish()

    def while_down(instants: Iterable[float]) -> int:
        return sum(killed <= instant < restarted for instant in instants)

    queries = [instant for outcome in outcomes for instant in outcome.queries]
    latencies = sorted(value for outcome in outcomes for value in outcome.traffic.latencies)
    return Round(
        killed_at=killed - start,
        restarted_at=restarted - start,
        requests_while_down=sum(while_down(outcome.traffic.sent) for outcome in outcomes),
        queries_while_down=while_down(queries),
        fallbacks=sum(outcome.fallbacks for outcome in outcomes),
        p99_ms=percentile(latencies, 99) * 1000,
        errors=sum((outcome.traffic.errors for outcome in outcomes), Counter[str]()),
        origin_per_second=per_second((instant - start for instant in queries), STEP, seconds),
    )


def run(options: Options) -> Report:
    count = options.rounds or 1
    title = (
        f"Outage: Redis is dead for {options.down_for:g} s under a load aimed at "
        f"{options.rate:,} requests a second, {options.origin_ms:g} ms origin"
    )
    redis = describe_redis() + ("; the given server is left alone" if options.redis_url else "")
    announce(title, redis)
    rounds = interleave(ROWS, lambda row: measure(row, options), rounds=count, seed=options.seed)

    table = {row: _summary(results) for row, results in rounds.items()}
    leaked = [result.queries_while_down for result in rounds[FALLBACK]]
    return Report(
        title=title,
        redis=redis,
        table=table,
        notes=(
            f"{medians_of(count)}; errors are totals. The first three columns "
            "cover the time that Redis is dead; the others cover the whole run, including "
            f"{AFTER:g} s after it returns empty. {options.processes} processes ask for "
            f"{options.keys:,} keys, all cached beforehand, by Zipf's law with exponent {SKEW}. "
            "No protection is redis-py, going to the origin on an error: it stays under 100% "
            "only by falling behind, and its backlog arrives afterwards. The local tier holds "
            f"{LOCAL_SHARE:.0%} of the keys with max_staleness={MAX_STALENESS}, and has no "
            "fallback. The last row has outage_loads=0 and answers with a placeholder."
        ),
        checks=[
            no_errors(result.errors for results in rounds.values() for result in results),
            Check(
                "with fallback only, the origin sees none in any round",
                " ".join(map(str, leaked)),
                not any(leaked),
            ),
        ],
        rounds=rounds,
        draw=lambda axes: _draw(axes, rounds),
    )


def _summary(results: list[Round]) -> dict[str, float]:
    return {
        "requests a second": median(
            round(result.requests_while_down / (result.restarted_at - result.killed_at))
            for result in results
        ),
        "origin queries": median(result.queries_while_down for result in results),
        "% of requests": median(result.origin_percent for result in results),
        "fallbacks": median(result.fallbacks for result in results),
        "p99 ms": median(result.p99_ms for result in results),
        "errors": sum(result.errors.total() for result in results),
    }


def _draw(axes: "Axes", rounds: Mapping[str, list[Round]]) -> None:
    shown = {
        row: typical(results, lambda result: result.origin_percent)
        for row, results in rounds.items()
    }
    rates = {row: result.origin_per_second for row, result in shown.items()}
    draw_origin_queries(axes, rates, STEP, "the load began")
    dead = shown[LOCAL].killed_at, shown[LOCAL].restarted_at
    axes.axvspan(*dead, color="grey", alpha=0.15, linewidth=0, label="Redis is dead")
