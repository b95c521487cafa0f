"""A stand-in for the database. It logs every query, and load does not make one slower."""

import asyncio
import time
from array import array
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import orjson
import pydantic

Record = dict[str, Any]
RECORD_BYTES = 250
OLD, NEW = 0, 1
LONG_TTL = 3600


def record(id: int, version: int = NEW) -> Record:
    """A product that is `RECORD_BYTES` long as JSON."""
    product = {
        "id": id,
        "version": version,
        "name": f"Product {id}",
        "price": 19.99,
        "in_stock": True,
        "categories": ["kitchen", "sale"],
        "seller": {"id": 42, "country": "NL"},
        "description": "",
    }
    product["description"] = "x" * (RECORD_BYTES - len(orjson.dumps(product)))
    return product


class Seller(pydantic.BaseModel):
    id: int
    country: str


class Product(pydantic.BaseModel):
    id: int
    version: int
    name: str
    price: float
    in_stock: bool
    categories: list[str]
    seller: Seller
    description: str


@dataclass(frozen=True)
class FrozenProduct:
    id: int
    name: str
    price: float
    in_stock: bool
    categories: tuple[str, ...]
    description: str


def frozen(id: int) -> FrozenProduct:
    """A product of about the same size that is immutable all the way down."""
    return FrozenProduct(id, f"Product {id}", 19.99, True, ("kitchen", "sale"), "x" * 140)


class Origin:
    def __init__(self, latency: float, connections: int | None = None) -> None:
        """With `connections`, queries wait their turn for one."""
        self.latency = latency
        self.hangs_once = False
        """Set this, and the next query never ends."""
        self._pool = asyncio.Semaphore(connections) if connections else nullcontext()
        self.version = NEW
        self.running = 0
        self.queries = array("d")
        """The instant at which each query arrived."""
        self.answering = asyncio.Event()
        """Clear this to keep queries from finishing."""
        self.answering.set()

    def reset(self) -> None:
        self.queries = array("d")

    async def query(self, id: int) -> Record:
        async with self._pool:
            self.queries.append(time.monotonic())
            self.running += 1
            hangs, self.hangs_once = self.hangs_once, False
            try:
                await (asyncio.Future() if hangs else asyncio.sleep(self.latency))
                await self.answering.wait()
            finally:
                self.running -= 1
        return record(id, self.version)
