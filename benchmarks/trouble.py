"""The storms that real services get: steady, impatient callers, while something goes wrong."""

import asyncio
import itertools
import logging
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import redis

from asynccache import Cache
from benchmarks.harness.options import Options
from benchmarks.harness.origin import LONG_TTL, Origin, Record
from benchmarks.harness.report import Report, announce, no_errors
from benchmarks.harness.rounds import interleave, typical
from benchmarks.harness.site import Address
from benchmarks.harness.textbook import Textbook
from benchmarks.harness.traffic import paced
from benchmarks.harness.workers import Worker, Workers, seconds_until, soon
from tests.support.servers import describe_redis, start_redis

if TYPE_CHECKING:
    from matplotlib.axes import Axes

NO_CACHE, MUTEX, CACHED = WAYS = "no cache", "SET NX mutex", "asynccache"
HUNG, KILLED, STALLED, OVERLOADED = STORMS = (
    "first query hangs",
    "loading process killed",
    "Redis stalls",
    "overload, Redis down",
)
ANSWERED, FALLBACK, TIMED_OUT = "answered", "fallback", "timed out"

PATIENCE = 1.0
SECONDS = 4.0
RATE = 200
LEASE = 5
"""The default `load_lease`, which the mutex gets too."""
STALL_FROM, STALL = 1.0, 1.2
POOL, SLOW_QUERY = 10, 0.1
"""In the overload: each process's connections to the origin, and the seconds a query takes."""


@dataclass(frozen=True)
class Round:
    callers: Counter[str]
    queries: int
    errors: Counter[str]


class TroubleWorker(Worker):
    """Serves one storm, since that leaves its connections and its cache changed."""

    async def set_up(self, storm: str, way: str) -> None:
        logging.getLogger("asynccache").setLevel(logging.ERROR)
        overloaded = storm == OVERLOADED
        origin = Origin(SLOW_QUERY, POOL) if overloaded else Origin(self.options.origin_seconds)
        self.origin, self.callers = origin, Counter[str]()
        self.textbook = Textbook(self.address, origin, lock_seconds=LEASE)
        self.cache = Cache(
            self.address.url,
            namespace=self.address.namespace,
            outage_loads=POOL if overloaded else None,
        )
        fallback = (lambda id: {"id": id, FALLBACK: True}) if overloaded else None

        @self.cache.cached(LONG_TTL, key="product:{id}", fallback=fallback)
        async def cached(id: int) -> Record:
            return await origin.query(id)

        async def mutex(id: int) -> Record:
            with suppress(redis.ConnectionError):
                return await self.textbook.mutex(id)
            return await origin.query(id)

        self.call = {NO_CACHE: origin.query, MUTEX: mutex, CACHED: cached}[way]
        await self.call(-1 - self.index)
        origin.reset()

    async def request(self, id: int) -> None:
        try:
            async with asyncio.timeout(PATIENCE):
                value = await self.call(id)
        except TimeoutError:
            self.callers[TIMED_OUT] += 1
            return
        if value["id"] != id:
            raise ValueError("wrong value")
        self.callers[FALLBACK if FALLBACK in value else ANSWERED] += 1

    async def hang(self) -> None:
        """In the first worker, make a request whose query never ends."""
        if self.index == 0:
            self.origin.hangs_once = True
            self.first = asyncio.create_task(self.request(0))
            while not self.origin.running:
                await asyncio.sleep(0.001)

    async def serve(self, storm: str, start: float) -> Round:
        count = self.options.processes
        rate, ids = RATE / count, itertools.repeat(0)
        if storm == STALLED:  # Every tenth of a second, a new key is the hot one.
            ids = (int(10 * number / rate) for number in itertools.count())
        elif storm == OVERLOADED:
            rate, ids = 2 * POOL / SLOW_QUERY, itertools.count(self.index, count)
        start += self.index / count / rate
        traffic = await paced(self.request, ids, rate=rate, start=start, seconds=SECONDS)
        return Round(self.callers, len(self.origin.queries), traffic.errors)

    async def aclose(self) -> None:
        await self.textbook.aclose()
        await self.cache.aclose()


def measure(storm: str, way: str, options: Options) -> Round:
    with (
        start_redis() as server,
        Workers(TroubleWorker, address := Address(server.url), options) as pool,
    ):
        pool.run(TroubleWorker.set_up, storm, way)
        if storm == HUNG:
            pool.run(TroubleWorker.hang)
        elif storm == KILLED:
            with Workers(TroubleWorker, address, replace(options, processes=1)) as doomed:
                doomed.run(TroubleWorker.set_up, storm, way)
                doomed.run(TroubleWorker.hang)
                doomed.kill()
        elif storm == OVERLOADED:
            server.kill()
        finish = pool.start(TroubleWorker.serve, storm, start := soon())
        if storm == STALLED:
            time.sleep(seconds_until(start + STALL_FROM))
            server.freeze()
            time.sleep(STALL)
            server.thaw()
        results = finish()
    return Round(
        callers=sum((result.callers for result in results), Counter[str]()),
        queries=sum(result.queries for result in results) + (storm == KILLED),
        errors=sum((result.errors for result in results), Counter[str]()),
    )


def run(options: Options) -> Report:
    count = options.rounds or 1
    title = (
        f"Trouble: {SECONDS:g} s of callers with a {PATIENCE:g} s timeout, in "
        f"{options.processes} processes"
    )
    server = describe_redis() + ("; the given server is left alone" if options.redis_url else "")
    announce(title, server)
    rows = {f"{storm}: {way}": (storm, way) for storm in STORMS for way in WAYS}
    rounds = interleave(
        list(rows), lambda row: measure(*rows[row], options), rounds=count, seed=options.seed
    )
    shown = {row: typical(rounds[row], lambda result: result.callers[ANSWERED]) for row in rows}
    overload = shown[f"{OVERLOADED}: {CACHED}"]
    useful = 100 * overload.callers[ANSWERED] / max(1, overload.queries)
    return Report(
        title=title,
        redis=server,
        table={
            row: {
                "callers": result.callers.total(),
                **{fate: result.callers[fate] for fate in (ANSWERED, FALLBACK, TIMED_OUT)},
                "origin queries": result.queries,
            }
            for row, result in shown.items()
        },
        notes=(
            f"Of {count} interleaved round{'s' * (count > 1)}, each row shows the one with the "
            f"median of callers answered. In the first three storms {RATE} callers a second want "
            f"one missing key, the origin takes {options.origin_ms:g} ms, and the cache has its "
            f"defaults. The mutex expires after {LEASE} s, as a lease does. Redis stalls for "
            f"{STALL:g} s, in a storm whose hot key changes ten times a second. In the overload "
            f"every caller wants a key of its own, at twice the rate that {POOL} connections to "
            f"a {SLOW_QUERY * 1000:g} ms origin allow each process; the cache has "
            f"outage_loads={POOL} and a fallback, and the mutex goes to the origin."
        ),
        checks=[
            no_errors(result.errors for results in rounds.values() for result in results),
        ],
        figures={f"{OVERLOADED}, the cache's queries that answered a caller": f"{useful:.1f}%"},
        rounds=rounds,
        draw=lambda axes: _draw(axes, shown),
    )


def _draw(axes: "Axes", shown: Mapping[str, Round]) -> None:
    left = [0.0] * len(shown)
    for fate, colour in ((ANSWERED, "C0"), (FALLBACK, "C9"), (TIMED_OUT, "C3")):
        shares = [100 * result.callers[fate] / result.callers.total() for result in shown.values()]
        labels = [f"{row} ({result.queries:,} queries)" for row, result in shown.items()]
        axes.barh(labels, shares, left=left, color=colour, label=fate)
        left = [before + share for before, share in zip(left, shares, strict=True)]
    axes.invert_yaxis()
    axes.set(xlabel="callers, %", xlim=(0, 100))
