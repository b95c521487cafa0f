"""The CPU time of every public operation, through each interface, and an entry's size in Redis."""

import asyncio
import dataclasses
import gc
import itertools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, NamedTuple

import orjson

from asynccache import Cache
from benchmarks.harness.cases import CASES, KEYS, RECORD, Call, Case, Kit
from benchmarks.harness.options import Options, choose
from benchmarks.harness.origin import LONG_TTL, RECORD_BYTES
from benchmarks.harness.pace import blocking_cpu_per_call, cpu_per_call
from benchmarks.harness.report import Report, announce
from benchmarks.harness.rounds import median, medians_of, progress
from benchmarks.harness.site import Site, open_site
from benchmarks.harness.tier import until_serving
from benchmarks.harness.traffic import flat_out
from benchmarks.harness.workers import Worker, Workers

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SECONDS = 0.05
TASKS, LARGE_TASKS = 256, 2
BYTES = "bytes"


class Interface(NamedTuple):
    local: bool = False
    url: str | None = None
    alone: bool = False
    blocking: bool = False


INTERFACES = {
    "Redis": Interface(),
    "local tier": Interface(local=True),
    "one at a time": Interface(alone=True),
    "sync": Interface(blocking=True),
    "memory": Interface(url="memory://"),
}

Times = dict[str, list[float]]
"""Each round's microseconds for a call, by interface."""


class OperationWorker(Worker):
    async def measure(self, name: str, interfaces: Sequence[str], rounds: int) -> Times:
        """The interfaces take turns, so that all meet the same machine."""
        case = CASES[name]
        gc.collect()
        gc.freeze()  # Or one collection of all that was imported would swamp a round.
        async with AsyncExitStack() as stack:
            timers = {
                each: await self._timer(case, INTERFACES[each], stack, f"{number}")
                for number, each in enumerate(interfaces)
                if case.blocks or not INTERFACES[each].blocking
            }
            times: Times = {each: [] for each in timers}
            for each in [*timers] * rounds:
                times[each].append(await timers[each]())
        return times

    async def _timer(
        self, case: Case, how: Interface, stack: AsyncExitStack, suffix: str
    ) -> Callable[[], Awaitable[float]]:
        namespace = f"{self.address.namespace}:{suffix}"
        cache = Cache(how.url or self.address.url, namespace=namespace, local=how.local)
        await stack.enter_async_context(cache)
        if how.local:
            await until_serving(cache)
        kit, ids = Kit(cache, blocking=how.blocking), case.ids()
        call: Call = await case.build(kit)
        tasks = 1 if how.alone else LARGE_TASKS if case.large else TASKS

        first = itertools.islice(ids, 2 * case.keys or 1)
        if how.blocking:
            await asyncio.to_thread(list, map(call, first))
        else:
            await flat_out(call, first, tasks=min(case.keys or 1, TASKS))

        async def timer() -> float:
            kit.loads = 0
            if how.blocking:
                seconds = await asyncio.to_thread(blocking_cpu_per_call, call, ids, SECONDS)
            else:
                seconds = await cpu_per_call(call, ids, tasks, SECONDS)
            if case.hit and kit.loads:
                raise RuntimeError(f"{kit.loads:,} loads among calls that should all be hits")
            return seconds * 1e6

        return timer


def _sizes(site: Site) -> dict[str, str]:
    """What a record takes in Redis, by MEMORY USAGE, with its key and its share of any others."""

    async def store(write: Callable[[Cache], Call]) -> None:
        async with Cache(site.address.url, namespace=site.address.namespace) as cache:
            await flat_out(write(cache), range(10_000, 14_000))

    def cached(**options: object) -> Callable[[Cache], Call]:
        return lambda cache: Kit(cache, blocking=False).function(**options)

    figures = {}
    for way, write in {
        "cached": cached(),
        "cached with a tag of its own": cached(tags=["product:{id}"]),
        "set": lambda cache: lambda id: cache.set(f"product:{id}", RECORD, ttl=LONG_TTL),
    }.items():
        asyncio.run(store(write))
        figures[f"bytes for a {RECORD_BYTES}-byte record, {way}"] = f"{site.memory() / 4000:.0f}"
        site.clean()
    site.client.set(f"{site.address.namespace}:product:10000", orjson.dumps(RECORD), ex=LONG_TTL)
    figures["bytes for its bare JSON"] = f"{site.memory()}"
    return figures


def run(options: Options) -> Report:
    title, count = "Microseconds of CPU time for a call, worst first", options.rounds or 3
    names, interfaces = choose([*CASES, BYTES], options.only), choose(INTERFACES, options.through)
    rounds: dict[str, Times] = {}
    with (
        open_site(options.redis_url) as site,
        Workers(OperationWorker, site.address, dataclasses.replace(options, processes=1)) as pool,
    ):
        announce(title, site.description)
        for name in filter(CASES.__contains__, names):
            progress(name)
            (rounds[name],) = pool.run(OperationWorker.measure, name, interfaces, count)
            site.clean()
        figures = _sizes(site) if BYTES in names else {}

    medians = {
        name: {each: median(values) for each, values in times.items()}
        for name, times in rounds.items()
    }
    worst_first = sorted(medians, key=lambda name: -medians[name].get(interfaces[0], 0))
    return Report(
        title=title,
        redis=site.description,
        table={
            name: {each: medians[name].get(each, "") for each in interfaces} for name in worst_first
        },
        notes=(
            f"{medians_of(count)} of {SECONDS:g} s. The time is that of all the process's threads, "
            f"and leaves out Redis's. Calls come from {TASKS} tasks, or {LARGE_TASKS} if inputs "
            "are large, so they share round trips, unless they are made one at a time, as "
            "blocking calls through .sync are. Values are "
            f"{RECORD_BYTES}-byte dicts, and calls go round {KEYS} keys, unless the row says "
            "otherwise. Loaders cost nothing, and no other process has a tier."
        ),
        figures=figures,
        checks=[],
        rounds={name: [times] for name, times in rounds.items()},
        draw=lambda axes: _draw(axes, {name: medians[name] for name in worst_first}, interfaces),
    )


def _draw(axes: "Axes", medians: Mapping[str, Mapping[str, float]], interfaces: list[str]) -> None:
    axes.figure.set_figheight(3 + len(medians) / 6)
    for each in interfaces:
        axes.plot([row.get(each) for row in medians.values()], list(medians), ".", label=each)
    axes.invert_yaxis()
    axes.set(xscale="log", xlabel="microseconds of CPU time for a call, on a logarithmic scale")
