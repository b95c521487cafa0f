"""Beside other Python caches: a storm on a missing key, and reads that race writes."""

import asyncio
import itertools
import random
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from benchmarks.harness import peers
from benchmarks.harness.options import Options
from benchmarks.harness.origin import Origin, Record
from benchmarks.harness.report import Check, Report, announce
from benchmarks.harness.rounds import interleave, median, medians_of, percentile, with_spread
from benchmarks.harness.site import Address
from benchmarks.harness.versions import Versions, versions_file
from benchmarks.harness.workers import Worker, Workers, seconds_until, soon
from tests.support.servers import RedisServer, start_redis

if TYPE_CHECKING:
    from matplotlib.axes import Axes

HISTORY_KEYS = 4
HISTORY_SECONDS = 1.0
STORM_LIMIT = 20


@dataclass(frozen=True)
class Round:
    storm_loads: int
    storm_p99_ms: float
    storm_errors: Counter[str]
    reads: int
    stale_reads: int


class PeerWorker(Worker):
    async def set_up(self, peer: str, versions: str) -> None:
        self.versions = shared = Versions(versions)
        self.origin = origin = Origin(self.options.origin_seconds)

        async def slow(id: int) -> Record:
            return await origin.query(id)

        async def versioned(id: int) -> Record:
            seen = shared.written[id]
            await asyncio.sleep(random.uniform(0, 0.005))
            return {"version": seen}

        decorate = await peers.connect(peer, self.address)
        self.slow, self.row = (decorate(loader.__name__, loader) for loader in (slow, versioned))
        await asyncio.gather(*(self.slow.call(-id) for id in range(1, 101)))
        await self.slow.warm_up(-1)

    async def line_up(self) -> None:
        async def caller() -> float:
            await self.gate.wait()
            await self.slow.call(0)
            return time.monotonic()

        self.gate = asyncio.Event()
        self.callers = [
            asyncio.create_task(caller()) for _ in self.share(range(self.options.callers))
        ]
        self.everyone = asyncio.gather(*self.callers, return_exceptions=True)
        await asyncio.sleep(0)
        self.origin.reset()

    async def storm(self, instant: float) -> tuple[list[float], int, Counter[str]]:
        await asyncio.sleep(seconds_until(instant))
        self.gate.set()
        await asyncio.wait([self.everyone], timeout=STORM_LIMIT)
        latencies, errors = [], Counter[str]()
        for task in self.callers:
            if task.cancel() or task.cancelled():
                errors["unanswered"] += 1
                latencies.append(STORM_LIMIT)
            elif error := task.exception():
                errors[type(error).__name__] += 1
            else:
                latencies.append(task.result() - instant)
        return latencies, len(self.origin.queries), errors

    async def history(self, start: float) -> tuple[int, int]:
        """Readers, and a writer for each key. Returns the reads, and how many were stale."""
        shared, end, counts = self.versions, start + HISTORY_SECONDS, Counter[bool]()

        async def read() -> None:
            while time.monotonic() < end:
                confirmed = shared.confirmed[id := random.randrange(HISTORY_KEYS)]
                with suppress(Exception):  # A read that fails is not stale; storms count errors.
                    counts[(await self.row.call(id))["version"] < confirmed] += 1
                await asyncio.sleep(0.001)

        async def write(id: int) -> None:
            while time.monotonic() < end:
                with shared.writing(id):
                    await self.row.invalidate(id)
                await asyncio.sleep(random.uniform(0, 0.02))

        await asyncio.sleep(seconds_until(start))
        writers = map(write, self.share(range(HISTORY_KEYS)))
        await asyncio.gather(*writers, *(read() for _ in range(8)))
        return counts.total(), counts[True]


def _measure(server: RedisServer, options: Options, peer: str) -> Round:
    server.client().flushall()  # It is this benchmark's own.
    with (
        versions_file(HISTORY_KEYS) as versions,
        Workers(PeerWorker, Address(server.url), options, limit=120, grace=0) as pool,
    ):
        pool.run(PeerWorker.set_up, peer, versions)
        histories = pool.run(PeerWorker.history, soon())
        pool.run(PeerWorker.line_up)
        storms = pool.run(PeerWorker.storm, soon())
    latencies = sorted(itertools.chain(*(latencies for latencies, _, _ in storms)))
    return Round(
        sum(loads for _, loads, _ in storms),
        round(percentile(latencies, 99) * 1000, 1) if latencies else STORM_LIMIT * 1000.0,
        sum((errors for _, _, errors in storms), Counter[str]()),
        *map(sum, zip(*histories, strict=True)),
    )


def run(options: Options) -> Report:
    title, count = "Storms and stale reads, beside other Python caches", options.rounds or 2
    names = peers.chosen(options)
    with start_redis("--maxclients", "20000") as server:
        announce(title, server.description)
        rounds = interleave(
            names, lambda peer: _measure(server, options, peer), rounds=count, seed=options.seed
        )

    return Report(
        title=title,
        redis=server.description,
        table={peer: _summary(results) for peer, results in rounds.items()},
        notes=(
            f"{peers.versions(names)}. {medians_of(count)} in fresh processes, "
            "with half the range as a share of the median; reads are totals. The storm is "
            f"{options.callers:,} callers in {options.processes} processes on a missing key, cut "
            f"off at {STORM_LIMIT} s. A read is stale if it gives a version older than one whose "
            "invalidation had returned before it began."
        ),
        checks=[_flawless(peer, rounds[peer]) for peer in peers.NEVER_STALE if peer in rounds],
        rounds=rounds,
        draw=lambda axes: _draw(axes, rounds),
    )


def _flawless(peer: str, results: list[Round]) -> Check:
    counts = [f"{r.storm_loads}/{r.storm_errors.total()}/{r.stale_reads}" for r in results]
    claim = f"{peer} has 1 load, no error and no stale read in every round"
    return Check(claim, " ".join(counts), set(counts) == {"1/0/0"})


def _summary(results: list[Round]) -> dict[str, float | str]:
    reads = sum(result.reads for result in results)
    return {
        "storm loads": median(result.storm_loads for result in results),
        "errors": median(result.storm_errors.total() for result in results),
        "p99 ms": with_spread([result.storm_p99_ms for result in results]),
        "reads": reads,
        "stale reads": f"{sum(result.stale_reads for result in results) / max(reads, 1):.2%}",
    }


def _draw(axes: "Axes", rounds: Mapping[str, list[Round]]) -> None:
    for peer, results in rounds.items():
        axes.barh(peer, median(result.storm_p99_ms for result in results), color="C0")
    axes.invert_yaxis()
    axes.set(xscale="log", xlabel="the storm's p99 in milliseconds, on a logarithmic scale")
    axes.xaxis.set_major_formatter("{x:,.0f}")
