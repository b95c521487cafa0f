"""What a write costs when other processes hold copies, and whether they serve stale ones."""

import asyncio
import itertools
import random
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from asynccache import Cache
from benchmarks.harness.options import Options, choose
from benchmarks.harness.origin import LONG_TTL
from benchmarks.harness.peers import NEVER_STALE, OURS, TIERS
from benchmarks.harness.report import Check, Report, announce, no_errors
from benchmarks.harness.rounds import interleave, percentile, progress
from benchmarks.harness.site import Site, open_site
from benchmarks.harness.tier import local_hits, until_serving
from benchmarks.harness.versions import Versions, versions_file
from benchmarks.harness.workers import Worker, Workers, seconds_until, soon

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SIZES = {f"{count} workers": count for count in (4, 16, 64)}
KINDS = INVALIDATE, SET = "invalidate", "set"
KEYS = 4
LOAD_SECONDS = 0.002


@dataclass(frozen=True)
class Phase:
    seconds: float
    writers: int
    """Each is in a process of its own."""
    pause: float
    """A writer's mean pause between writes."""
    reads: int
    """A second, by all processes together."""


CALM = Phase(seconds=1.5, writers=1, pause=0.002, reads=100)
RACE = Phase(seconds=1.0, writers=KEYS, pause=0.04, reads=4_000)


@dataclass
class Outcome:
    milliseconds: dict[str, list[float]] = field(default_factory=lambda: {k: [] for k in KINDS})
    counts: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)


Round = tuple[list[Outcome], list[Outcome]]
"""Each worker's outcome of the calm, and of the race."""


class WriteWorker(Worker):
    async def open(self, tier: str, namespace: str, versions: str) -> None:
        self.versions = Versions(versions)
        self.chance = random.Random(f"{self.options.seed}/{self.index}")
        self.cache = Cache(self.address.url, namespace=namespace, local=TIERS[tier])

        @self.cache.cached(LONG_TTL, key="row:{id}")
        async def row(id: int) -> int:
            version = self.versions.written[id]
            await asyncio.sleep(self.chance.uniform(0, LOAD_SECONDS))
            return version

        self.row = row
        if TIERS[tier]:
            await until_serving(self.cache)
        await asyncio.gather(*map(row, range(KEYS)))

    async def work(self, phase: Phase, start: float) -> Outcome:
        outcome, end = Outcome(), start + phase.seconds
        await asyncio.sleep(seconds_until(start))
        before = local_hits(self.cache)
        async with asyncio.TaskGroup() as group:
            if self.index < phase.writers:
                group.create_task(self._write(phase, end, outcome))
            due, rate = start, phase.reads / self.options.processes
            while (due := due + self.chance.expovariate(rate)) < end:
                await asyncio.sleep(seconds_until(due))
                group.create_task(self._read(outcome))
        outcome.counts["local"] = local_hits(self.cache) - before
        return outcome

    async def _read(self, outcome: Outcome) -> None:
        confirmed = self.versions.confirmed[id := self.chance.randrange(KEYS)]
        stale = await self.row(id) < confirmed
        outcome.counts.update(reads=1, stale=stale)

    async def _write(self, phase: Phase, end: float, outcome: Outcome) -> None:
        id, kinds = self.index, itertools.cycle(KINDS)
        while time.monotonic() < end:
            kind, began = next(kinds), time.perf_counter()
            with self.versions.writing(id) as version:
                confirmed = await (
                    self.row.set(version, id) if kind == SET else self.row.invalidate(id)
                )
            outcome.milliseconds[kind].append((time.perf_counter() - began) * 1000)
            if not confirmed:
                outcome.errors[f"unconfirmed {kind}"] += 1
            await asyncio.sleep(self.chance.uniform(0, 2 * phase.pause))

    async def close(self) -> None:
        await self.cache.aclose()


def _measure(site: Site, options: Options, tiers: list[str], count: int) -> dict[str, list[Round]]:
    numbers = itertools.count()

    def measure(tier: str) -> Round:
        # A namespace that has had a tier may make writers wait, so each round has a new one.
        with versions_file(KEYS) as versions:
            pool.run(WriteWorker.open, tier, f"{site.address.namespace}:{next(numbers)}", versions)
            calm, race = (pool.run(WriteWorker.work, phase, soon()) for phase in (CALM, RACE))
            pool.run(WriteWorker.close)
        site.clean()
        return calm, race

    with Workers(WriteWorker, site.address, options) as pool:
        return interleave(tiers, measure, rounds=count, seed=options.seed)


@dataclass(frozen=True)
class Summary:
    calm: dict[str, list[float]]
    """Every write's milliseconds, in order, by kind."""
    racing: list[float]
    counts: Counter[str]
    errors: Counter[str]

    @classmethod
    def of(cls, rounds: list[Round]) -> "Summary":
        calm, race = ([*itertools.chain(*phase)] for phase in zip(*rounds, strict=True))
        return cls(
            {kind: sorted(ms for it in calm for ms in it.milliseconds[kind]) for kind in KINDS},
            sorted(ms for it in race for kind in KINDS for ms in it.milliseconds[kind]),
            sum((it.counts for it in calm + race), Counter[str]()),
            sum((it.errors for it in calm + race), Counter[str]()),
        )

    def cells(self) -> dict[str, float | str]:
        def spread(times: list[float]) -> str:
            return f"{percentile(times, 50):.2f}; {percentile(times, 99):.2f}" if times else ""

        return {
            **{f"{kind} ms": spread(times) for kind, times in self.calm.items()},
            "writes": sum(map(len, self.calm.values())),
            "racing ms": spread(self.racing),
            "reads": self.counts["reads"],
            "local": f"{self.counts['local'] / self.counts['reads']:.0%}",
            "stale": self.counts["stale"],
        }


def run(options: Options) -> Report:
    title, count = "A write's latency, with a local tier in every process", options.rounds or 2
    sizes, tiers = choose(SIZES, options.only), choose(TIERS, options.peers)
    found: dict[tuple[str, str], Summary] = {}
    with open_site(options.redis_url) as site:
        announce(title, site.description)
        for size in sizes:
            progress(size)
            measured = _measure(site, replace(options, processes=SIZES[size]), tiers, count)
            found |= {(size, tier): Summary.of(rounds) for tier, rounds in measured.items()}

    stale = sum(it.counts["stale"] for (_, tier), it in found.items() if tier in NEVER_STALE)
    return Report(
        title=title,
        redis=site.description,
        table={f"{size}: {tier}": it.cells() for (size, tier), it in found.items()},
        notes=(
            f"Each time is the median, and then the p99, of all the writes of {count} interleaved "
            f"round{'s' * (count > 1)}. For {CALM.seconds:g} s one process invalidates and sets "
            f"a key in turn, with pauses of about {CALM.pause * 1000:g} ms, while all together "
            f"read {KEYS} keys {CALM.reads} times a second. Then they race for {RACE.seconds:g} s, "
            f"with {RACE.writers} writers that pause for about {RACE.pause * 1000:g} ms, and "
            f"{RACE.reads:,} reads a second. A read is stale if it gives a version older than one "
            "whose write had returned before it began. Workers and Redis share this machine's "
            "cores, so a writer also waits for the others' turns on them."
        ),
        figures={
            f"{size}: {tier}, median over that with no tier": ", ".join(
                f"{kind} {percentile(times, 50) / percentile(found[size, OURS].calm[kind], 50):.1f}"
                for kind, times in it.calm.items()
                if times
            )
            for (size, tier), it in found.items()
            if tier != OURS and OURS in tiers
        },
        checks=[
            no_errors(it.errors for it in found.values()),
            Check("no stale read without max_staleness", f"{stale:,}", not stale),
        ],
        rounds={f"{size}: {tier}": [it] for (size, tier), it in found.items()},
        draw=lambda axes: _draw(axes, found, sizes, tiers),
    )


def _draw(
    axes: "Axes", found: Mapping[tuple[str, str], Summary], sizes: list[str], tiers: list[str]
) -> None:
    for tier in tiers:
        medians = [percentile(found[size, tier].calm[INVALIDATE], 50) for size in sizes]
        axes.plot(sizes, medians, "o-", label=tier)
    axes.set(ylabel="an invalidation's median, ms", ylim=(0, None))
