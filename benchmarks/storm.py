"""Many callers in several processes, released together on a hot key that has just expired."""

import asyncio
import gc
import itertools
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from asynccache import Cache
from benchmarks.harness.options import Options, choose
from benchmarks.harness.origin import LONG_TTL, NEW, OLD, Origin, Record, record
from benchmarks.harness.report import Check, Report, announce, no_errors
from benchmarks.harness.rounds import interleave, median, medians_of, percentile, progress, typical
from benchmarks.harness.site import Address, Site, open_site
from benchmarks.harness.slowlog import timing_scripts
from benchmarks.harness.textbook import POOL_SIZE, Textbook
from benchmarks.harness.workers import Worker, Workers, seconds_until, soon

if TYPE_CHECKING:
    from matplotlib.axes import Axes

UNPROTECTED = "no protection"
MUTEX = "SET NX mutex, 50 ms polls"
WAITING = "asynccache, waiting"
LOGICAL = "asynccache, logical expiry"
FLOOR = "floor: one future, no cache"
ROWS = (UNPROTECTED, MUTEX, WAITING, LOGICAL, FLOOR)

OLD_TTL = 0.05
GIVE_UP = 90


def lifetime(value: Record) -> float:
    """The old value expires just before the release, and the new one outlasts any round."""
    return OLD_TTL if value["version"] == OLD else LONG_TTL


@dataclass(frozen=True)
class Outcome:
    """What one worker's callers saw."""

    latencies: list[float]
    old_values: int
    errors: Counter[str]


@dataclass(frozen=True)
class Round:
    loads: int
    old_values: int
    errors: Counter[str]
    commands: Counter[str]
    percentiles_ms: list[float]
    """The 0th to the 100th."""


class StormWorker(Worker):
    def __init__(self, index: int, address: Address, options: Options) -> None:
        super().__init__(index, address, options)
        self.origin = origin = Origin(options.origin_seconds)
        self.textbook = Textbook(address, origin)
        self.cache = cache = Cache(address.url, namespace=address.namespace)
        self.futures: dict[int, asyncio.Future[Record]] = {}

        @cache.cached(ttl=lifetime, key="waiting:{id}")
        async def waiting(id: int) -> Record:
            return await origin.query(id)

        @cache.cached(ttl=lifetime, stale_for=LONG_TTL, key="logical:{id}")
        async def logical(id: int) -> Record:
            return await origin.query(id)

        self.rows: dict[str, Callable[[int], Awaitable[Record]]] = {
            UNPROTECTED: self.textbook.cache_aside,
            MUTEX: self.textbook.mutex,
            WAITING: waiting,
            LOGICAL: logical,
            FLOOR: self.share_one_future,
        }

    async def share_one_future(self, id: int) -> Record:
        if id not in self.futures:
            self.futures[id] = asyncio.create_task(self.origin.query(id))
        return await self.futures[id]

    async def store_old_value(self, row: str, id: int) -> None:
        if self.index == 0 and row in (UNPROTECTED, MUTEX):
            await self.textbook.put(record(id, OLD), OLD_TTL)
        elif self.index == 0 and row in (WAITING, LOGICAL):
            self.origin.version = OLD
            await self.rows[row](id)
            self.origin.version = NEW

    async def line_up(self, row: str, id: int, callers: int, stall_origin: bool) -> None:
        """Create this worker's callers, and park them at the gate."""
        call, gate = self.rows[row], asyncio.Event()
        ends: list[float] = []
        answers: list[tuple[int, int] | str] = []

        async def caller() -> None:
            await gate.wait()
            try:
                value = await call(id)
                answers.append((value["id"], value["version"]))
            except Exception as error:
                answers.append(type(error).__name__)
            ends.append(time.monotonic())

        self.gate, self.ends, self.answers = gate, ends, answers
        self.tasks = [asyncio.create_task(caller()) for _ in self.share(range(callers))]
        self.everyone = asyncio.gather(*self.tasks, return_exceptions=True)
        await asyncio.sleep(0)
        self.origin.reset()
        if stall_origin:
            self.origin.answering.clear()
        gc.collect()

    async def release(self, instant: float) -> None:
        await asyncio.sleep(seconds_until(instant))
        self.gate.set()
        await asyncio.wait([self.everyone], timeout=GIVE_UP)

    async def outcome(self, row: str, id: int, instant: float) -> Outcome:
        errors = Counter[str]()
        for task in self.tasks:
            if task.cancel() or task.cancelled():
                errors["unanswered"] += 1
                self.ends.append(time.monotonic())
        await self.everyone
        self.origin.answering.set()
        right = {(id, NEW), (id, OLD)} if row == LOGICAL else {(id, NEW)}
        for answer in self.answers:
            if answer not in right:
                errors[answer if isinstance(answer, str) else "wrong value"] += 1
        return Outcome([end - instant for end in self.ends], self.answers.count((id, OLD)), errors)

    async def loads(self) -> int:
        """How many loads this worker began, once none is running."""
        while self.origin.running:
            await asyncio.sleep(0.005)
        return len(self.origin.queries)

    async def aclose(self) -> None:
        await self.textbook.aclose()
        await self.cache.aclose()


class Storm:
    def __init__(self, site: Site, workers: Workers[StormWorker]) -> None:
        self._site, self._workers = site, workers
        self._ids = itertools.count(1)

    def measure(self, row: str, callers: int, *, stall_origin: bool = False) -> Round:
        run, id = self._workers.run, next(self._ids)
        run(StormWorker.store_old_value, row, id)
        run(StormWorker.line_up, row, id, callers, stall_origin)
        time.sleep(OLD_TTL)
        with self._site.counting_commands() as commands:
            instant = soon()
            run(StormWorker.release, instant)
            outcomes = run(StormWorker.outcome, row, id, instant)
            loads = self._loads_when_quiet()
        if row not in (WAITING, LOGICAL):
            del commands["ping"]  # The idle cache's heartbeat is no part of these rows.
        latencies = sorted(seconds for outcome in outcomes for seconds in outcome.latencies)
        return Round(
            loads=loads,
            old_values=sum(outcome.old_values for outcome in outcomes),
            errors=sum((outcome.errors for outcome in outcomes), Counter[str]()),
            commands=commands,
            percentiles_ms=[round(percentile(latencies, p) * 1000, 2) for p in range(101)],
        )

    def _loads_when_quiet(self) -> int:
        """A refresh may begin, and store its result, after the last caller has its answer."""
        deadline = time.monotonic() + 10
        while not any(self._workers.run(StormWorker.loads)) and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.1)
        return sum(self._workers.run(StormWorker.loads))


def run(options: Options) -> Report:
    callers, count = options.callers, options.rounds or 5
    rows = choose(ROWS, options.only)
    title = (
        f"Storm: {callers:,} callers in {options.processes} processes on a key that has just "
        f"expired, {options.origin_ms:g} ms origin"
    )
    with (
        open_site(options.redis_url) as site,
        timing_scripts(site, options) as scripts,
        Workers(StormWorker, site.address, options) as pool,
    ):
        announce(title, site.description)
        storm = Storm(site, pool)
        progress("warming connections")
        for row in rows:
            storm.measure(row, 2 * POOL_SIZE * options.processes)
        rounds = interleave(
            rows, lambda row: storm.measure(row, callers), rounds=count, seed=options.seed
        )
        stalled = []
        if LOGICAL in rows:
            progress("logical expiry again, with an origin that answers only after the last caller")
            stalled.append(storm.measure(LOGICAL, callers, stall_origin=True))

    table = {row: _summary(results) for row, results in rounds.items()}
    figures = {}
    if WAITING in rows and FLOOR in rows:
        ratio = table[WAITING]["p99 ms"] / table[FLOOR]["p99 ms"]
        figures["waiting, p99 over the floor's"] = f"{ratio:.2f}"
    checks = [no_errors(result.errors for result in itertools.chain(stalled, *rounds.values()))]
    if WAITING in rows:
        checks.append(_one_load("waiting", rounds[WAITING]))
    for result in stalled:
        checks += [
            _one_load("logical expiry", [*rounds[LOGICAL], result]),
            Check(
                "logical expiry, no caller waits for the load",
                f"{result.old_values:,} of {callers:,} answered while the origin was stalled",
                result.old_values == callers,
            ),
        ]
    return Report(
        title=title,
        redis=site.description,
        table=table,
        notes=(
            f"{medians_of(count)}; errors are totals. Latency counts from the "
            "common release. Redis commands are the server's own count, including those that "
            "scripts run inside it. The floor loads once per process and hands all callers the "
            f"same object. The redis-py rows have {POOL_SIZE} connections per process."
        ),
        figures=figures | scripts.figures(),
        checks=checks,
        rounds={**rounds, f"{LOGICAL}, stalled origin": stalled},
        draw=lambda axes: _draw(axes, rounds),
    )


def _summary(results: list[Round]) -> dict[str, float]:
    return {
        "origin loads": median(result.loads for result in results),
        "errors": sum(result.errors.total() for result in results),
        "p50 ms": median(result.percentiles_ms[50] for result in results),
        "p99 ms": median(result.percentiles_ms[99] for result in results),
        "max ms": median(result.percentiles_ms[100] for result in results),
        "Redis commands": median(result.commands.total() for result in results),
    }


def _one_load(name: str, results: list[Round]) -> Check:
    loads = [result.loads for result in results]
    claim = f"{name}, exactly 1 load in every round"
    return Check(claim, " ".join(map(str, loads)), set(loads) == {1})


def _draw(axes: "Axes", rounds: Mapping[str, list[Round]]) -> None:
    for row, results in rounds.items():
        shown = typical(results, lambda result: result.percentiles_ms[99])
        label = f"{row} ({shown.loads:,} load{'s' * (shown.loads != 1)})"
        axes.plot(shown.percentiles_ms, range(101), "--" if row == FLOOR else "-", label=label)
    axes.set(
        xscale="log",
        xlabel="milliseconds since the release, in the round with the median p99",
        ylabel="callers answered, %",
    )
    axes.xaxis.set_major_formatter("{x:,g}")
