"""What a cached page costs in FastAPI, beside no cache and beside other libraries."""

import asyncio
import dataclasses
import itertools
from collections.abc import Callable
from contextlib import ExitStack
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import orjson
from fastapi import FastAPI

from asynccache import Cache
from asynccache.asgi import CacheMiddleware, Rule
from benchmarks.harness.options import Options, choose
from benchmarks.harness.origin import RECORD_BYTES, record
from benchmarks.harness.pace import cpu_per_call
from benchmarks.harness.report import Report, announce
from benchmarks.harness.rounds import interleave, median, medians_of
from benchmarks.harness.site import Address, open_site
from benchmarks.harness.workers import Worker, Workers

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PAGES = 256
SECONDS = 0.25
STORM = 200
TTL = 3600
ROUTE = "/products/{id}"
TASKS = {"µs, 256 tasks": 256, "µs, 1 task": 1}

BROWSER = [
    (b"host", b"shop.example"),
    (b"connection", b"keep-alive"),
    (b"sec-ch-ua", b'"Chromium";v="140", "Not=A?Brand";v="24"'),
    (b"sec-ch-ua-mobile", b"?0"),
    (b"sec-ch-ua-platform", b'"Linux"'),
    (b"user-agent", b"Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 Chrome/140.0.0.0"),
    (b"accept", b"text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8"),
    (b"sec-fetch-site", b"none"),
    (b"sec-fetch-mode", b"navigate"),
    (b"sec-fetch-dest", b"document"),
    (b"accept-encoding", b"gzip, deflate, br, zstd"),
    (b"accept-language", b"en-GB,en;q=0.9"),
    (b"cookie", b"_ga=GA1.1.1234567890.1700000000; _fbp=fb.1.1700000000000.123456789"),
]

App = Callable[..., Any]
Build = Callable[[Callable[..., Any], Address], App]
"""Sets a library up, and gives an application with this endpoint."""


def _serving(endpoint: Callable[..., Any]) -> FastAPI:
    app = FastAPI()
    app.get(ROUTE)(endpoint)
    return app


def _middleware(*, around: bool, local: bool) -> Build:
    def build(endpoint: Callable[..., Any], address: Address) -> App:
        cache = Cache(address.url, namespace=f"{address.namespace}:{around}-{local}", local=local)
        app, routes = _serving(endpoint), {ROUTE: Rule(TTL, tags=["product:{id}"])}
        if around:
            return CacheMiddleware(app, cache=cache, routes=routes)
        app.add_middleware(CacheMiddleware, cache=cache, routes=routes)
        return app

    return build


def _cached(endpoint: Callable[..., Any], address: Address) -> App:
    return _serving(Cache(address.url, namespace=address.namespace).cached(TTL)(endpoint))


def _fastapi_cache(endpoint: Callable[..., Any], address: Address) -> App:
    from fastapi_cache import FastAPICache
    from fastapi_cache.backends.redis import RedisBackend
    from fastapi_cache.decorator import cache
    from redis.asyncio import Redis

    client = Redis.from_url(address.url, max_connections=1000)
    FastAPICache.init(RedisBackend(client), prefix=f"{address.namespace}:fastapi-cache")
    return _serving(cache(expire=TTL)(endpoint))


def _cashews(**options: bool) -> Build:
    def build(endpoint: Callable[..., Any], address: Address) -> App:
        from cashews import Cache

        cache, key = Cache(), f"{address.namespace}:cashews{len(options)}:{{id}}"
        cache.setup(address.url, **options)
        return _serving(cache(ttl=TTL, key=key)(endpoint))

    return build


UNCACHED = "no cache"
ROWS: dict[str, Build] = {
    "asynccache, around the app": _middleware(around=True, local=False),
    "asynccache, around the app, local": _middleware(around=True, local=True),
    "asynccache, add_middleware": _middleware(around=False, local=False),
    "asynccache, add_middleware, local": _middleware(around=False, local=True),
    "asynccache, cached": _cached,
    "fastapi-cache2": _fastapi_cache,
    "cashews": _cashews(),
    "cashews, client-side": _cashews(client_side=True),
    UNCACHED: lambda endpoint, address: _serving(endpoint),
}


class PageWorker(Worker):
    async def prepare(self, row: str) -> None:
        self.renders, self.latency, self.is_cached = 0, 0.0, row != UNCACHED
        self.ids, value = itertools.cycle(range(PAGES)), record(1)

        async def product(id: int) -> dict[str, Any]:
            self.renders += 1
            if self.latency:
                await asyncio.sleep(self.latency)
            return value

        self.app = ROWS[row](product, self.address)
        for id in [*range(PAGES)] * 3:
            start, body = await self.get(id)
            if (start["status"], orjson.loads(body["body"])) != (200, value):
                raise RuntimeError(f"{row}: a response differs from what was rendered")
        await cpu_per_call(self.get, self.ids, max(TASKS.values()), SECONDS)

    async def get(self, id: int) -> list[Any]:
        """One request, as a server would make it."""
        path, sent = f"/products/{id}", []
        scope = {
            "type": "http",
            "method": "GET",
            "scheme": "http",
            "root_path": "",
            "path": path,
            "raw_path": path.encode(),
            "query_string": b"",
            "headers": BROWSER.copy(),
        }

        async def send(message: Any) -> None:
            sent.append(message)

        await self.app(scope, _no_body, send)
        return sent

    async def cost(self, tasks: int) -> float:
        self.renders = 0
        seconds = await cpu_per_call(self.get, self.ids, tasks, SECONDS)
        if self.renders and self.is_cached:
            raise RuntimeError(f"{self.renders} renders where all should be hits")
        return seconds * 1e6

    async def storm(self) -> int:
        self.renders, self.latency = 0, self.options.origin_seconds
        await asyncio.gather(*(self.get(PAGES) for _ in range(STORM)))
        return self.renders


async def _no_body() -> dict[str, Any]:
    return {"type": "http.request", "body": b""}


def run(options: Options) -> Report:
    title, count = "CPU time for a cached page in FastAPI", options.rounds or 5
    rows, alone = choose(ROWS, options.peers), dataclasses.replace(options, processes=1)
    with open_site(options.redis_url) as site, ExitStack() as stack:
        announce(title, site.description)
        pools = {}
        for row in rows:
            pools[row] = stack.enter_context(Workers(PageWorker, site.address, alone, grace=0))
            pools[row].run(PageWorker.prepare, row)
        costs = {
            column: interleave(
                rows,
                lambda row, tasks=tasks: pools[row].run(PageWorker.cost, tasks)[0],
                rounds=count,
                seed=options.seed,
            )
            for column, tasks in TASKS.items()
        }
        renders = {row: pools[row].run(PageWorker.storm)[0] for row in rows}

    table = {row: {column: median(by[row]) for column, by in costs.items()} for row in rows}
    libraries = ["fastapi", *(name for name in ("fastapi-cache2", "cashews") if name in rows)]
    return Report(
        title=title,
        redis=site.description,
        table={row: {**table[row], "renders in a storm": renders[row]} for row in rows},
        notes=(
            f"{', '.join(f'{name} {version(name)}' for name in libraries)}. {medians_of(count)} of "
            f"{SECONDS:g} s. Each row has one process, which calls its FastAPI application with "
            f"no server between, with a browser's {len(BROWSER)} headers and analytics cookies. "
            f"The endpoint costs nothing and returns {RECORD_BYTES} bytes of JSON, and requests go "
            f"round {PAGES} pages. The time is that process's, for each request, and not Redis's. "
            f"The storm is {STORM} requests at once for a new page that takes "
            f"{options.origin_ms:g} ms. With add_middleware, a hit still passes FastAPI's "
            "outer layers. The other libraries decorate the endpoint, as cached does."
        ),
        checks=[],
        rounds={f"{row}: {column}": it for column, by in costs.items() for row, it in by.items()},
        draw=lambda axes: _draw(axes, table),
    )


def _draw(axes: "Axes", table: dict[str, dict[str, float]]) -> None:
    for place, column in enumerate(TASKS):
        at = [index + (place - 0.5) * 0.4 for index in range(len(table))]
        axes.barh(at, [cells[column] for cells in table.values()], height=0.4, label=column)
    axes.set_yticks(range(len(table)), list(table))
    axes.invert_yaxis()
    axes.set(xlabel="microseconds of CPU time for each request")
