"""Calls a second beside other Python caches: the same Redis, the same work, a process each."""

import asyncio
import dataclasses
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from benchmarks.harness import peers
from benchmarks.harness.options import BadInput, Options, choose
from benchmarks.harness.origin import RECORD_BYTES, frozen, record
from benchmarks.harness.pace import calls_a_second
from benchmarks.harness.peers import (
    ASYNC_LRU,
    CACHEBOX,
    GLIDE,
    OURS,
    OURS_LOCAL,
    PEERS,
    PLAIN,
    VCACHE,
    WITH_COPIES,
)
from benchmarks.harness.report import Report, announce
from benchmarks.harness.rounds import interleave, median, medians_of, progress, with_spread
from benchmarks.harness.site import Address
from benchmarks.harness.traffic import flat_out
from benchmarks.harness.workers import Worker, Workers
from tests.support.servers import RedisServer, start_redis

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TASKS = 256
SECONDS = 0.25
FROZEN_LIMIT = 6


@dataclass(frozen=True)
class Work:
    tasks: int
    keys: int
    """How many are asked for in turn. With none, every key is new."""
    value: object
    peers: Sequence[str] = tuple(PEERS)


MANY, WIDE, SINGLE, MISSES = "hits, 256 tasks", "16,384 keys", "hits, 1 task", "misses"
TEXT, DATACLASS, FROZEN = "str", "dataclass", "Redis frozen"
WORKS = {
    MANY: Work(TASKS, TASKS, record(1)),
    # The others take many seconds to store this many keys, or would mix in local hits.
    WIDE: Work(TASKS, 16_384, record(1), (OURS, VCACHE, GLIDE, PLAIN)),
    SINGLE: Work(1, TASKS, record(1)),
    TEXT: Work(1, TASKS, "x" * RECORD_BYTES, tuple(WITH_COPIES)),
    DATACLASS: Work(
        1,
        TASKS,
        frozen(1),
        tuple(peer for peer in WITH_COPIES if peer != peers.CACHEKIT),  # It does not store one.
    ),
    MISSES: Work(TASKS, 0, record(1)),
}
RATIOS = [
    (WIDE, OURS, VCACHE),
    (WIDE, OURS, GLIDE),
    (SINGLE, OURS, PLAIN),
    (TEXT, OURS_LOCAL, CACHEBOX),
    (TEXT, OURS_LOCAL, ASYNC_LRU),
    (DATACLASS, OURS_LOCAL, CACHEBOX),
    (MISSES, OURS, PLAIN),
]

Rates = Mapping[str, Mapping[str, list[int]]]
"""Each round's calls a second, by work and then by peer."""


class SpeedWorker(Worker):
    async def connect(self, peer: str) -> None:
        self.decorate = await peers.connect(peer, self.address)
        self.loads = 0
        self.plain = self._cached("plain", record(1))

    def _cached(self, name: str, value: object) -> peers.Cached:
        async def loader(id: int) -> object:
            self.loads += 1
            return value

        loader.__qualname__ = loader.__name__ = name
        loader.__annotations__["return"] = type(value)
        return self.decorate(name, loader)

    async def prepare(self, name: str) -> None:
        self.work = work = WORKS[name]
        cached = self._cached(f"work{list(WORKS).index(name)}", work.value)
        self.call = cached.call
        self.ids = itertools.cycle(range(work.keys)) if work.keys else itertools.count()
        await cached.warm_up(-1)
        if await self.call(-1) != work.value:
            raise RuntimeError(f"{name}: a hit differs from what was loaded")
        for _ in range(2):
            await flat_out(self.call, range(work.keys), tasks=32)
        await calls_a_second(self.call, self.ids, work.tasks, SECONDS / 2)

    async def pace(self) -> int:
        self.loads = 0
        rate, calls = await calls_a_second(self.call, self.ids, self.work.tasks, SECONDS)
        if self.loads != (0 if self.work.keys else calls):
            raise RuntimeError(f"{self.loads} loads in {calls} calls")
        return rate

    async def own_copy(self) -> str:
        await self.plain.warm_up(0)
        *_, first, second = [await self.plain.call(0) for _ in range(3)]
        if first is second:
            return "no"
        return "shallow" if first["seller"] is second["seller"] else "yes"

    async def frozen(self) -> str:
        """What two calls for new keys do, one after the other."""
        outcomes = []
        for id in (1, 2):
            began = time.monotonic()
            call = asyncio.ensure_future(self.plain.call(id))
            await asyncio.wait([call], timeout=FROZEN_LIMIT)
            if not call.done():
                return ", ".join([*outcomes, f"none in {FROZEN_LIMIT} s"])
            took = time.monotonic() - began
            how_long = f"{took:.1f} s" if took >= 0.1 else f"{took * 1000:.1f} ms"
            outcomes.append(f"error in {how_long}" if call.exception() else how_long)
        return ", ".join(outcomes)


Pools = Mapping[str, Workers[SpeedWorker]]


def _rates(work: str, pools: Pools, rounds: int, seed: int) -> dict[str, list[int]]:
    progress(work)
    names = [peer for peer in pools if peer in WORKS[work].peers]
    for peer in names:
        pools[peer].run(SpeedWorker.prepare, work)
    return interleave(
        names, lambda peer: pools[peer].run(SpeedWorker.pace)[0], rounds=rounds, seed=seed
    )


def _while_frozen(server: RedisServer, pools: Pools) -> dict[str, str]:
    server.freeze()
    try:
        waits: dict[str, Callable[[], list[str]]] = {
            peer: pool.start(SpeedWorker.frozen) for peer, pool in pools.items()
        }
        return {peer: wait()[0] for peer, wait in waits.items()}
    finally:
        server.thaw()


def run(options: Options) -> Report:
    title, count = "Calls a second, beside other Python caches", options.rounds or 5
    chosen, alone = (
        choose([*WORKS, FROZEN], options.only),
        dataclasses.replace(options, processes=1),
    )
    names = [
        peer
        for peer in peers.chosen(options)
        if any(work == FROZEN or peer in WORKS[work].peers for work in chosen)
    ]
    if not names:
        raise BadInput("none of these --peers does the work that --only names")
    with start_redis("--maxclients", "20000") as server, ExitStack() as stack:
        announce(title, server.description)
        pools, copies = {}, {}
        for peer in names:
            pool = Workers(SpeedWorker, Address(server.url), alone, limit=120, grace=0)
            pools[peer] = stack.enter_context(pool)
            pool.run(SpeedWorker.connect, peer)
            (copies[peer],) = pool.run(SpeedWorker.own_copy)
        rates = {
            work: _rates(work, pools, count, options.seed) for work in chosen if work != FROZEN
        }
        outcomes = _while_frozen(server, pools) if FROZEN in chosen else {}

    return Report(
        title=title,
        redis=server.description,
        table={
            peer: {work: with_spread(by[peer]) if peer in by else "" for work, by in rates.items()}
            | {"own copy": copies[peer]}
            | ({FROZEN: outcomes[peer]} if outcomes else {})
            for peer in names
        },
        notes=(
            f"{peers.versions(names)}. {medians_of(count)} of {SECONDS:g} s, "
            "with half the range as a share of the median. Each library has one process. Values "
            f"are {RECORD_BYTES}-byte dicts, and hits go round {TASKS} keys, unless the column "
            f"says otherwise. The column of {WIDE} and the misses have {TASKS} tasks; a str and a "
            "frozen dataclass are read by one. The loader costs nothing. With Redis frozen, two "
            "calls are made in a row. A ratio is the median of the rounds' own ratios."
        ),
        figures=_ratios(rates),
        checks=[],
        rounds={f"{peer}: {work}": it for work, by in rates.items() for peer, it in by.items()},
        draw=lambda axes: _draw(axes, names, rates),
    )


def _ratios(rates: Rates) -> dict[str, str]:
    figures = {}
    for work, ours, other in RATIOS:
        if {ours, other} <= (by := rates.get(work, {})).keys():
            ratio = median(a / b for a, b in zip(by[ours], by[other], strict=True))
            figures[f"{work}: {ours} over {other}"] = f"{ratio:.2f}"
    return figures


def _draw(axes: "Axes", names: list[str], rates: Rates) -> None:
    shown = [work for work in (MANY, SINGLE, MISSES) if work in rates] or list(rates)
    for place, work in enumerate(shown):
        rows = [names.index(peer) + (place - 1) * 0.27 for peer in rates[work]]
        axes.barh(rows, list(map(median, rates[work].values())), height=0.27, label=work)
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.set(xscale="log", xlabel="calls a second in one process, on a logarithmic scale")
    axes.xaxis.set_major_formatter("{x:,.0f}")
