"""As `usage.py`, for plain functions and `.sync`."""

# pyright: reportUnnecessaryTypeIgnoreComment=error

from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self, assert_type

from asynccache import (
    Cache,
    EntryInfo,
    Lock,
    RateLimit,
    SyncCachedBatch,
    SyncCachedFunction,
    SyncLock,
)

cache = Cache("memory://")


@dataclass
class Product:
    id: int


@cache.cached(ttl=60, ignore=["fresh"])
def get_product(id: int, *, fresh: bool = False) -> Product | None:
    return Product(id)


@cache.cached_many(ttl=60, over="ids", key="product:{ids}")
def get_products(ids: list[int]) -> dict[int, Product]:
    return {}


@cache.cached(ttl=60)
async def price(id: int) -> float:
    return 1.0


@cache.cached(ttl=60)
def untyped(id: int) -> Any:
    return id


@cache.lock("stock:{id}")
@cache.cached(ttl=60)
def stock(id: int) -> int:
    return id


@cache.invalidating("products")
def save(product: Product) -> int:
    return product.id


annotated: SyncCachedFunction[..., Product | None] = get_product
batch: SyncCachedBatch[..., dict[int, Product]] = get_products


def functions() -> None:
    assert_type(get_product(7, fresh=True), Product | None)
    assert_type(get_product.refresh(7), Product | None)
    assert_type(get_product.uncached(7), Product | None)
    assert_type(get_product.invalidate(7), bool)
    assert_type(get_product.set(Product(7), 7), bool)
    assert_type(get_products([7]), dict[int, Product])
    assert_type(get_products.set(Product(7), 7), bool)
    assert_type(price.sync(7), float)
    assert_type(price.sync.refresh(7), float)
    assert_type(price.sync.invalidate(7), bool)
    assert_type(stock(7), int)
    assert_type(stock.invalidate(7), bool)
    assert_type(save(Product(7)), int)
    untyped(7).anything()
    untyped.invalidate(7)

    get_product("7")  # type: ignore[arg-type]
    get_product.refresh()  # type: ignore[call-arg]
    get_product.set("a product", 7)  # type: ignore[arg-type]
    price.sync("7")  # type: ignore[arg-type]


async def not_awaitable() -> None:
    await get_product.invalidate(7)  # type: ignore[misc]


class Port(Protocol):
    def find(self, name: str) -> list[Product]: ...


class Shop:
    @cache.cached(ttl=60, ignore=["self"])
    def find(self, name: str) -> list[Product]:
        return []

    @cache.cached(ttl=60, ignore=["self"])
    async def count(self, since: int) -> int:
        return 0

    @cache.cached(ttl=60)
    @classmethod
    def default(cls, region: str) -> Self:
        return cls()

    @cache.cached(ttl=60)
    @staticmethod
    def rate(currency: str) -> float:
        return 1.0


class FakeShop(Shop):
    def find(self, name: str) -> list[Product]:
        return []


ports: list[Port] = [Shop(), FakeShop()]


def methods(shop: Shop) -> None:
    assert_type(shop.find("tea"), list[Product])
    assert_type(shop.find.refresh("tea"), list[Product])  # pyright: ignore
    assert_type(shop.count.sync(1), int)  # pyright: ignore
    assert_type(FakeShop.default("eu"), FakeShop)
    assert_type(shop.rate("EUR"), float)

    shop.find(7)  # type: ignore[arg-type]
    shop.count.sync("1")  # type: ignore[arg-type]


def by_key() -> None:
    assert_type(cache.sync.get("k"), Any)
    assert_type(cache.sync.get("k", 0, type=list[Product]), list[Product] | int)
    assert_type(cache.sync.get_many(["k"], type=Product), dict[str, Product])
    assert_type(cache.sync.get_or_load("k", lambda: Product(7), ttl=60), Product)
    assert_type(cache.sync.get_or_load("k", lambda: price(7), ttl=60), float)
    assert_type(cache.sync.set("k", 1, ttl=60), bool)
    assert_type(cache.sync.incr("k", ttl=60), int)
    assert_type(cache.sync.invalidate("k", "l"), bool)
    assert_type(cache.sync.inspect("k"), EntryInfo)

    cache.sync.get(7)  # type: ignore[call-overload]
    cache.sync.set("k", 1)  # type: ignore[call-arg]
    cache.sync.get_or_load("k", lambda: 1, ttl=60, stale=5)  # type: ignore[call-overload]


def coordinating() -> None:
    with cache.lock("a") as lock, cache.invalidating("k"):
        assert_type(lock, Lock)
        assert_type(lock.sync.owned(), bool)
    assert_type(cache.sync.lock("a", wait=0), SyncLock)
    assert_type(cache.lock("a").sync.acquire(), Literal[True])
    assert_type(cache.rate_limiter("api", rate=1, per=1).sync.hit("ann"), RateLimit)
    assert_type(cache.sync.bloom("ids", capacity=9).might_contain_many([1]), list[bool])

    cache.sync.lock("a", lese=5)  # type: ignore[call-arg]
    cache.bloom("ids", capacity=9).sync.add(1.5)  # type: ignore[arg-type]
