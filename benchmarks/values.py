"""Calls that return pydantic rows, beside pydantic's own dump and validation with no Redis."""

import gc
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, TypeAdapter

from asynccache import Cache
from benchmarks.harness.options import Options
from benchmarks.harness.origin import LONG_TTL
from benchmarks.harness.report import Report, announce
from benchmarks.harness.rounds import median, progress
from benchmarks.harness.site import Address, open_site
from benchmarks.harness.workers import Worker, Workers

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ROWS = 10_000
CALLS = ("miss", "hit")


class Product(BaseModel):
    id: int
    name: str
    price: Decimal
    at: datetime


class Line(BaseModel):
    sku: str
    count: int = 1


class Order(BaseModel):
    id: uuid.UUID
    placed: datetime
    labels: list[str]
    lines: list[Line]
    note: str | None = None


def product(id: int) -> Product:
    return Product(id=id, name=f"Product {id}", price=Decimal(id) / 100, at=datetime.now(UTC))


def order(id: int) -> Order:
    lines = [{"sku": f"sku-{id}-{line}"} for line in range(id % 4)]
    placed = datetime.now(UTC).isoformat()
    return Order(id=uuid.uuid4(), placed=placed, labels=["new", str(id)], lines=lines)


CASES = {
    "flat rows": (Product, product, False),
    "nested rows": (Order, order, False),
    "flat rows, compressed": (Product, product, True),
}


async def milliseconds(call: Callable[[], Awaitable[Any]], right: object) -> float:
    gc.collect()
    began = time.perf_counter()
    result = await call()
    took = time.perf_counter() - began
    if result != right:
        raise ValueError("A result came back changed")
    return 1000 * took


class ValuesWorker(Worker):
    def __init__(self, index: int, address: Address, options: Options) -> None:
        super().__init__(index, address, options)
        self.cache = Cache(address.url, namespace=address.namespace)

    async def measure(self, case: str) -> dict[str, float]:
        model, make, compress = CASES[case]
        rows, adapter = [make(id) for id in range(ROWS)], TypeAdapter(list[model])
        text, key = adapter.dump_json(rows), uuid.uuid4().hex

        @self.cache.cached(LONG_TTL, key=key, compress=compress)
        async def report() -> list[model]:
            return rows

        async def both_ways() -> object:
            return adapter.validate_json(adapter.dump_json(rows))

        async def one_way() -> object:
            return adapter.validate_json(text)

        calls = {"pydantic miss": both_ways, "miss": report, "pydantic hit": one_way, "hit": report}
        times = {name: await milliseconds(call, rows) for name, call in calls.items()}
        return times | {"kB": (await self.cache.inspect(key)).size / 1000}

    async def aclose(self) -> None:
        await self.cache.aclose()


def run(options: Options) -> Report:
    title, count = f"{ROWS:,} pydantic rows in one result", options.rounds or 5
    rounds: dict[str, list[dict[str, float]]] = {case: [] for case in CASES}
    with (
        open_site(options.redis_url) as site,
        Workers(ValuesWorker, site.address, replace(options, processes=1)) as pool,
    ):
        announce(title, site.description)
        for number in range(count):
            progress(f"round {number + 1} of {count}")
            for case in CASES:
                rounds[case] += pool.run(ValuesWorker.measure, case)
            site.clean()

    ratios = {
        (case, call): median(each[call] / each[f"pydantic {call}"] for each in rounds[case])
        for case in CASES
        for call in CALLS
    }
    return Report(
        title=title,
        redis=site.description,
        table={
            case: {
                f"{call}, {unit}": text
                for call in CALLS
                for unit, text in [
                    ("ms", f"{median(each[call] for each in rounds[case]):.1f}"),
                    ("times pydantic", f"{ratios[case, call]:.2f}"),
                ]
            }
            | {"kB": f"{rounds[case][0]['kB']:,.0f}"}
            for case in CASES
        },
        notes=(
            f"Medians of {count} rounds. Each call is timed whole, with its round trips to Redis. "
            "A miss is compared with pydantic's dump_json and validate_json of the same rows, and "
            "a hit with validate_json alone."
        ),
        checks=[],
        rounds=rounds,
        draw=lambda axes: _draw(axes, ratios),
    )


def _draw(axes: "Axes", ratios: Mapping[tuple[str, str], float]) -> None:
    bars = axes.barh([f"{case}: a {call}" for case, call in ratios], list(ratios.values()))
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="grey")
    axes.invert_yaxis()
    axes.set_xlabel("times pydantic's time")
