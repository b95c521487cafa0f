"""What is cached, and what invalidates it."""

import asyncio
import os
from dataclasses import dataclass

from sqlalchemy import select

from asynccache import Cache
from asynccache.sqlalchemy import track
from examples.shop.database import Base, Product, sessions

PAGE_SIZE = 20
QUERY_SECONDS = 0.2
"""SQLite is too quick to need a cache, so each load waits as a busy database would."""

cache = Cache(os.environ["SHOP_CACHE_URL"], namespace="shop")

# All the invalidation that the shop has. A commit reaches every entry and page whose queries it
# could have changed.
track(Base, cache)


@dataclass(frozen=True)
class Item:
    """A product as it is cached. The ORM's row cannot be: it is tied to its session."""

    id: int
    name: str
    cents: int
    stock: int

    @classmethod
    def of(cls, row: Product) -> "Item":
        return cls(row.id, row.name, row.cents, row.stock)


async def all_ids() -> list[int]:
    async with sessions() as session:
        return list(await session.scalars(select(Product.id)))


known_ids = cache.bloom("product-ids", capacity=100_000, source=all_ids)


@cache.cached(300, key="product:{id}", exists=known_ids.might_contain)
async def get_item(id: int) -> Item | None:
    """The Bloom filter answers for made-up ids, which so never reach the database."""
    await asyncio.sleep(QUERY_SECONDS)
    async with sessions() as session:
        row = await session.get(Product, id)
        return Item.of(row) if row else None


@cache.cached_many(300, over="ids", key="product:{ids}")
async def get_items(ids: list[int]) -> dict[int, Item]:
    """Shares its entries with `get_item`, and is asked only for those that are missing."""
    await asyncio.sleep(QUERY_SECONDS)
    async with sessions() as session:
        rows = await session.scalars(select(Product).where(Product.id.in_(ids)))
        return {row.id: Item.of(row) for row in rows}


@cache.cached(300)
async def ids_on(page: int) -> list[int]:
    """It reads by no key, so any write to the table invalidates it."""
    newest = select(Product.id).order_by(Product.id.desc())
    async with sessions() as session:
        return list(await session.scalars(newest.offset((page - 1) * PAGE_SIZE).limit(PAGE_SIZE)))
