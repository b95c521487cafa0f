"""Hits a second from plain threads, beside Django's Redis backends."""

import asyncio
import dataclasses
import itertools
import platform
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from asynccache import Cache
from benchmarks.harness.options import Options, choose
from benchmarks.harness.origin import RECORD_BYTES, record
from benchmarks.harness.report import Report, announce
from benchmarks.harness.rounds import interleave, median, medians_of, progress, with_spread
from benchmarks.harness.site import Address
from benchmarks.harness.workers import Worker, Workers
from tests.support.servers import start_redis

if TYPE_CHECKING:
    from matplotlib.axes import Axes

KEYS = 256
SECONDS = 0.3
TTL = 3600
VALUE = record(1)
THREADS = {"1 thread": 1, "16 threads": 16}
DJANGO = "Django's RedisCache"

Get = Callable[[int], object]


def _function(address: Address, **options: Any) -> Callable[[], Get]:
    cache, loaded = Cache(address.url, namespace=address.namespace, **options), set()

    @cache.cached(TTL, key="record:{id}")
    def get(id: int) -> dict[str, Any] | None:
        return None if id in loaded else loaded.add(id) or VALUE  # A second load fails the run.

    return lambda: get


def _backend(path: str, address: Address, **options: Any) -> Callable[[], Get]:
    from django.conf import settings
    from django.core.cache import caches

    backend = {"BACKEND": path, "LOCATION": address.url, "KEY_PREFIX": address.namespace}
    settings.configure(CACHES={"default": backend | {"OPTIONS": options}}, SECRET_KEY="benchmark")
    for id in range(KEYS):
        caches["default"].set(f"record:{id}", VALUE, TTL)

    def in_this_thread() -> Get:
        get = caches["default"].get  # Django's `cache` proxy would look this up on every call.
        return lambda id: get(f"record:{id}")

    return in_this_thread


ROWS: dict[str, tuple[str, Callable[[Address], Callable[[], Get]]]] = {
    "asynccache, def": ("asynccache", _function),
    "asynccache, def, local": ("asynccache", partial(_function, local=True)),
    "asynccache, backend": ("asynccache", partial(_backend, "asynccache.django.CacheBackend")),
    "asynccache, backend, local": (
        "asynccache",
        partial(_backend, "asynccache.django.CacheBackend", local=True),
    ),
    DJANGO: ("django", partial(_backend, "django.core.cache.backends.redis.RedisCache")),
    "django-vcache": ("django-vcache", partial(_backend, "django_vcache.backend.ValkeyCache")),
}
"""Each with its package, and what sets it up and then gives a thread its way to read."""


class ThreadWorker(Worker):
    async def connect(self, row: str) -> None:
        self._new_get = await asyncio.to_thread(ROWS[row][1], self.address)
        self._pool = ThreadPoolExecutor(max(THREADS.values()))
        self._own = threading.local()
        for threads in THREADS.values():
            await self.pace(threads)

    async def pace(self, threads: int) -> int:
        together = threading.Barrier(threads)
        runs = [self._pool.submit(self._read, together) for _ in range(threads)]
        starts, ends, calls = zip(
            *await asyncio.gather(*map(asyncio.wrap_future, runs)), strict=True
        )
        return round(sum(calls) / (max(ends) - min(starts)))

    def _read(self, together: threading.Barrier) -> tuple[float, float, int]:
        if not hasattr(self._own, "get"):
            self._own.get = self._new_get()
            self._check(range(KEYS))
        get, ids, calls = self._own.get, itertools.cycle(range(KEYS)), 0
        together.wait()
        began = time.monotonic()
        while (now := time.monotonic()) < began + SECONDS:
            for id in itertools.islice(ids, 16):
                if get(id) is None:
                    raise RuntimeError("a call missed")
            calls += 16
        return began, now, calls

    def _check(self, ids: range) -> None:
        if any(self._own.get(id) != VALUE for id in ids):
            raise RuntimeError("a hit differs from what was stored")


def run(options: Options) -> Report:
    title, count = "Hits a second from plain threads", options.rounds or 5
    rows, alone = choose(ROWS, options.peers), dataclasses.replace(options, processes=1)
    rates: dict[str, dict[str, list[int]]] = {}
    with start_redis() as server, ExitStack() as stack:
        announce(title, server.description)
        pools = {}
        for row in rows:
            pool = Workers(ThreadWorker, Address(server.url), alone, limit=120, grace=0)
            pools[row] = stack.enter_context(pool)
            pool.run(ThreadWorker.connect, row)
        for column, threads in THREADS.items():
            progress(column)
            rates[column] = interleave(
                rows,
                lambda row, threads=threads: pools[row].run(ThreadWorker.pace, threads)[0],
                rounds=count,
                seed=options.seed,
            )

    table = {row: {column: with_spread(by[row]) for column, by in rates.items()} for row in rows}
    for row, (column, by) in itertools.product(rows if DJANGO in rows else (), rates.items()):
        ratio = median(ours / theirs for ours, theirs in zip(by[row], by[DJANGO], strict=True))
        table[row][f"over Django's, {column}"] = f"{ratio:.2f}"
    packages = dict.fromkeys(ROWS[row][0] for row in rows)
    return Report(
        title=title,
        redis=server.description,
        table=table,
        notes=(
            f"Python {platform.python_version()}, "
            f"{', '.join(f'{name} {version(name)}' for name in packages)}. {medians_of(count)} of "
            f"{SECONDS:g} s, with half the range as a share of the median. Each row has one "
            f"process, whose threads go round {KEYS} keys of {RECORD_BYTES}-byte dicts. A def is a "
            "cached plain function, and the other rows are the get of a Django backend. A ratio is "
            "the median of the rounds' own ratios."
        ),
        checks=[],
        rounds={f"{row}: {column}": it for column, by in rates.items() for row, it in by.items()},
        draw=lambda axes: _draw(axes, rows, rates),
    )


def _draw(axes: "Axes", rows: list[str], rates: dict[str, dict[str, list[int]]]) -> None:
    for place, (column, by) in enumerate(rates.items()):
        heights = [number + (place - 0.5) * 0.4 for number in range(len(rows))]
        axes.barh(heights, [median(by[row]) for row in rows], height=0.4, label=column)
    axes.set_yticks(range(len(rows)), rows)
    axes.invert_yaxis()
    axes.set(xscale="log", xlabel="hits a second in one process, on a logarithmic scale")
    axes.xaxis.set_major_formatter("{x:,.0f}")
