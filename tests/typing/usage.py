"""Exists to be type-checked, never run.

Each `type: ignore` marks a mistake that both mypy and pyright must report, since an unused one is
an error. A `pyright: ignore` marks what pyright cannot be told.
"""

# pyright: reportUnnecessaryTypeIgnoreComment=error

from abc import ABC, abstractmethod
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol, Self, assert_type, cast

from asynccache import Cache, CachedBatch, CachedFunction, KeyTemplate, LocalTier

cache = Cache("memory://", local=LocalTier(), load_timeout=timedelta(seconds=5))


@dataclass
class Product:
    id: int


@cache.cached(ttl=lambda product: product.id, key="product:{id}", ignore=["fresh"])
async def get_product(id: int, *, fresh: bool = False) -> Product | None:
    return Product(id)


class Shop:
    @cache.cached(ttl=60, ignore=["self"])
    async def find(self, name: str) -> list[Product]:
        return []

    @cache.cached(ttl=60)
    @classmethod
    async def count(cls, since: int) -> int:
        return 0

    @cache.cached(ttl=60)
    @staticmethod
    async def rate(currency: str) -> float:
        return 1.0


class Outlet(Shop):
    pass


async def functions() -> None:
    assert_type(await get_product(7, fresh=True), Product | None)
    assert_type(await get_product.refresh(7), Product | None)
    assert_type(await get_product.uncached(7), Product | None)
    assert_type(await get_product.invalidate(7), bool)
    assert_type(await get_product.set(Product(7), 7), bool)
    assert_type(get_product.key(7), str)

    await get_product("7")  # type: ignore[arg-type]
    await get_product()  # type: ignore[call-arg]
    await get_product(7, frehs=True)  # type: ignore[call-arg]
    await get_product.refresh("7")  # type: ignore[arg-type]
    await get_product.uncached("7")  # type: ignore[arg-type]
    await get_product.set("a product", 7)  # type: ignore[arg-type]
    get_product(7)  # type: ignore[unused-coroutine]


async def methods(shop: Shop, outlet: Outlet) -> None:
    assert_type(await shop.find("tea"), list[Product])
    assert_type(await outlet.find(name="tea"), list[Product])
    assert_type(await Shop.find(shop, "tea"), list[Product])
    assert_type(await shop.find.refresh("tea"), list[Product])  # pyright: ignore
    assert_type(await cast(CachedFunction[..., Any], shop.find).invalidate("tea"), bool)
    assert_type(await Shop.count(1), int)
    assert_type(await Outlet.count(1), int)
    assert_type(await shop.count(1), int)
    assert_type(await Shop.rate("EUR"), float)
    assert_type(await shop.rate("EUR"), float)

    await shop.find(7)  # type: ignore[arg-type]
    await outlet.find()  # type: ignore[call-arg]
    await shop.find.refresh(7)  # type: ignore[arg-type]
    await Shop.count("1")  # type: ignore[arg-type]
    await shop.rate(1)  # type: ignore[arg-type]


async def by_key() -> None:
    assert_type(await cache.get("k"), Any)
    assert_type(await cache.get("k", type=Product), Product | None)
    assert_type(await cache.get("k", 0, type=list[Product]), list[Product] | int)
    loaded = await cache.get_or_load("k", lambda: get_product(7), ttl=60, type=Product | None)
    assert_type(loaded, Product | None)
    assert_type(await cache.get_many(["k"], type=Product | None), dict[str, Product | None])
    assert_type(await cache.get_many(["k"]), dict[str, Any])
    assert_type(KeyTemplate("product:{id}").render({"id": 7}), str)

    await cache.get(7)  # type: ignore[call-overload]
    await cache.set("k", 1, ttl=[60])  # type: ignore[arg-type]
    await cache.get_or_load("k", get_product(7), ttl=60)  # type: ignore[arg-type]
    cache.configure("memory://", namepsace="shop")  # type: ignore[call-arg]


annotated: CachedFunction[..., Product | None] = get_product


@cache.cached_many(ttl=60, over="ids", key="product:{ids}", shares=get_product)
async def get_products(ids: list[int]) -> dict[int, Product]:
    return {}


batch: CachedBatch[..., dict[int, Product]] = get_products


@cache.lock("price:{id}")
@cache.cached(ttl=60)
async def locked_price(id: int) -> int:
    return id


@cache.cached(ttl=60)
async def search(*words: str, **filters: int) -> int:
    return 0


async def helpers() -> None:
    assert_type(await get_products.set(Product(7), 7), bool)
    assert_type(await locked_price(7), int)
    assert_type(await locked_price.invalidate(7), bool)
    assert_type(await search("tea"), int)
    assert_type(await search.invalidate("tea"), bool)


class Tea(Product):
    pass


class Port(Protocol):
    async def get(self, id: int) -> Product: ...
    async def get_all(self, ids: list[int]) -> dict[int, Product]: ...


class Base(ABC):
    @abstractmethod
    async def get(self, id: int) -> Product: ...

    @classmethod
    async def size(cls) -> int:
        return 0


class Repo(Base):
    @cache.cached(ttl=60, ignore=["self"])
    async def get(self, id: int) -> Product:
        return Product(id)

    @cache.cached_many(ttl=60, over="ids", key="repo:{ids}", ignore=["self"])
    async def get_all(self, ids: list[int]) -> dict[int, Product]:
        return {}

    @cache.cached(ttl=60)
    @classmethod
    async def size(cls) -> int:
        return 0

    @cache.cached(ttl=60)
    @classmethod
    async def default(cls, region: str) -> Self:
        return cls()

    @classmethod
    @cache.cached(ttl=60)
    async def other(cls) -> Self:
        return cls()

    @cache.cached(ttl=60)
    @classmethod
    async def every(cls) -> list[Self]:
        return []

    @cache.cached(ttl=60, ignore=["self"])
    async def exact(self, id: int, /) -> Product:
        return Product(id)

    @cache.cached(ttl=60, ignore=["self"])
    async def peers(self) -> list[Self]:
        return []


class TeaRepo(Repo):
    @cache.cached(ttl=60, ignore=["self"])
    async def get(self, id: int, fresh: bool = False) -> Tea:
        return Tea((await super().get(id)).id)


class FakeRepo(Repo):
    async def get(self, id: int) -> Product:
        return Product(id)

    async def get_all(self, ids: list[int]) -> dict[int, Product]:
        return {}


ports: list[Port] = [Repo(), TeaRepo(), FakeRepo()]


async def inheritance(repo: TeaRepo) -> list[TeaRepo]:
    assert_type(await repo.get(7), Tea)
    assert_type(await repo.exact(7), Product)
    assert_type(await repo.peers(), list[TeaRepo])
    assert_type(await Repo.default("eu"), Repo)
    assert_type(await TeaRepo.default("eu"), TeaRepo)
    assert_type(await repo.default("eu"), TeaRepo)
    assert_type(await TeaRepo.other(), TeaRepo)

    await TeaRepo.default(7)  # type: ignore[arg-type]
    every: list[TeaRepo] = await TeaRepo.every()
    return every
