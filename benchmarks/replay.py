"""An access trace from a file, with a share of writes, through each library."""

import asyncio
import random
import time
from array import array
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from benchmarks.harness import peers
from benchmarks.harness.options import BadInput, Options
from benchmarks.harness.origin import RECORD_BYTES, Record, record
from benchmarks.harness.report import Check, Report, announce, no_errors
from benchmarks.harness.rounds import interleave, median, medians_of
from benchmarks.harness.site import Address
from benchmarks.harness.trace import read_trace
from benchmarks.harness.traffic import flat_out
from benchmarks.harness.versions import Versions, versions_file
from benchmarks.harness.workers import Worker, Workers, seconds_until, soon
from tests.support.servers import RedisServer, start_redis

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TASKS = 32
ORIGIN_SECONDS = 0.001


@dataclass(frozen=True)
class Round:
    per_second: int
    counts: Counter[str]
    errors: Counter[str]


class ReplayWorker(Worker):
    async def set_up(self, peer: str, versions: str, shares: "list[array[int]]") -> None:
        self.versions, self.accesses = Versions(versions), shares[self.index]
        self.counts, self.errors = Counter[str](), Counter[str]()

        async def row(id: int) -> Record:
            self.counts["loads"] += 1
            version = self.versions.written[id]
            await asyncio.sleep(ORIGIN_SECONDS)
            return record(id, version)

        async def spare(id: int) -> Record:
            return record(id)

        decorate = await peers.connect(peer, self.address)
        self.row, warm = decorate("row", row), decorate("spare", spare)
        await flat_out(warm.call, range(TASKS), TASKS)
        await warm.warm_up(0)

    async def replay(self, start: float) -> tuple[float, Counter[str], Counter[str]]:
        await asyncio.sleep(seconds_until(start))
        await flat_out(self._access, self.accesses, TASKS)
        return time.monotonic() - start, self.counts, self.errors

    async def _access(self, id: int) -> None:
        await asyncio.sleep(0)  # A request arrives through the loop, even if its answer is local.
        try:
            if id < 0:
                with self.versions.writing(~id):
                    await self.row.invalidate(~id)
                return
            confirmed = self.versions.confirmed[id]
            value = await self.row.call(id)
        except Exception as error:
            self.errors[type(error).__name__] += 1
        else:
            if value["id"] != id:
                self.errors["wrong value"] += 1
            elif value["version"] < confirmed:
                self.counts["stale"] += 1


def deal(trace: "array[int]", options: Options) -> "list[array[int]]":
    """Each worker's accesses, with `~id` for a write. All of a key's writes go to one worker."""
    chance, shares = random.Random(options.seed), [array("i") for _ in range(options.processes)]
    for place, id in enumerate(trace):
        if chance.random() < options.writes:
            shares[id % len(shares)].append(~id)
        else:
            shares[place % len(shares)].append(id)
    return shares


def _measure(
    server: RedisServer, options: Options, peer: str, keys: int, shares: "list[array[int]]"
) -> Round:
    server.client().flushall()  # It is this benchmark's own.
    accesses = sum(map(len, shares))
    limit = 120 + accesses / 100
    with (
        versions_file(keys) as versions,
        Workers(ReplayWorker, Address(server.url), options, limit=limit, grace=0) as pool,
    ):
        pool.run(ReplayWorker.set_up, peer, versions, shares)
        seconds, counts, errors = zip(*pool.run(ReplayWorker.replay, soon()), strict=True)
    return Round(round(accesses / max(seconds)), sum(counts, Counter()), sum(errors, Counter()))


def run(options: Options) -> Report:
    if options.trace is None:
        raise BadInput("name a file of keys with --trace")
    trace = read_trace(options.trace, options.accesses, options.trace_format)
    keys, shares, count = max(trace) + 1, deal(trace, options), options.rounds or 1
    reads = sum(id >= 0 for share in shares for id in share)
    title = (
        f"Replay of {options.trace.name}: {'the first ' * (len(trace) == options.accesses)}"
        f"{len(trace):,} accesses, to {keys:,} keys, with {len(trace) - reads:,} made writes"
    )
    names = peers.chosen(options)
    with start_redis("--maxclients", "20000") as server:
        announce(title, server.description)
        rounds = interleave(
            names,
            lambda peer: _measure(server, options, peer, keys, shares),
            rounds=count,
            seed=options.seed,
        )

    table = {peer: _summary(results, reads) for peer, results in rounds.items()}
    stale = sum(it.counts["stale"] for peer in peers.NEVER_STALE for it in rounds.get(peer, ()))
    failed = no_errors(it.errors for peer in peers.TIERS for it in rounds.get(peer, ()))
    return Report(
        title=title,
        redis=server.description,
        table=table,
        notes=(
            f"{peers.versions(names)}. {medians_of(count)}, from empty caches. The accesses are "
            f"dealt in turn to {options.processes} processes, which make them as fast as {TASKS} "
            f"tasks each can. Values have {RECORD_BYTES} bytes, the origin takes "
            f"{ORIGIN_SECONDS * 1000:g} ms, and a process holds at most {peers.COPIES:,} copies "
            "where it can be told to. The writes are picked at random, the same for every "
            "library; each changes a row and invalidates its key. A read is stale if it gives a "
            "version older than one whose invalidation had returned before it began."
        ),
        checks=[
            Check("no error from asynccache", failed.measured, failed.passed),
            Check("no stale read from asynccache without max_staleness", f"{stale:,}", not stale),
        ]
        if rounds.keys() & peers.TIERS
        else [],
        rounds=rounds,
        draw=lambda axes: _draw(axes, table),
    )


def _summary(results: list[Round], reads: int) -> dict[str, float]:
    loads = median(result.counts["loads"] for result in results)
    return {
        "accesses a second": median(result.per_second for result in results),
        "origin loads": loads,
        "% of reads": 100 * loads / max(reads, 1),
        "stale reads": median(result.counts["stale"] for result in results),
        "errors": median(result.errors.total() for result in results),
    }


def _draw(axes: "Axes", table: Mapping[str, Mapping[str, float]]) -> None:
    bars = axes.barh(list(table), [cells["accesses a second"] for cells in table.values()])
    axes.bar_label(bars, [f"{cells['stale reads']:,} stale" for cells in table.values()], padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set_xlabel("accesses a second, in all processes")
    axes.xaxis.set_major_formatter("{x:,.0f}")
