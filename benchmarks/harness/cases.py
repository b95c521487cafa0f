"""Every public operation, as a call that takes a number. Each is built on a cache of its own."""

import itertools
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import pydantic

from asynccache import Cache, KeyTemplate, depends_on
from asynccache.asgi import CacheMiddleware, RateLimitMiddleware
from benchmarks.harness.origin import LONG_TTL, FrozenProduct, Product, Record, frozen, record

Call: TypeAlias = Callable[[int], Any]
KEYS, MANY_KEYS = 256, 16_384
SMALL, LARGE = 10, 1_000

RECORD = record(1)
MODEL = Product(**RECORD)
BIG = RECORD | {"description": "x" * 100_000}


class Query(pydantic.BaseModel):
    text: str
    page: int
    categories: list[str]


class Kit:
    """What a case is built from."""

    def __init__(self, cache: Cache, *, blocking: bool) -> None:
        self.cache, self.blocking = cache, blocking
        self.loads = 0

    def face(self, thing: Any) -> Any:
        """The cache, function, lock, limiter or filter, through the interface being timed."""
        return thing.sync if self.blocking else thing

    def loaded(self, value: Any) -> Any:
        self.loads += 1
        return value

    def function(self, value: Any = RECORD, returns: Any = Record, **options: Any) -> Any:
        async def product(id: int) -> returns:
            return self.loaded(value)

        return self.cache.cached(LONG_TTL, **{"key": "product:{id}"} | options)(product)


@dataclass(frozen=True)
class Case:
    build: Callable[[Kit], Awaitable[Call]]
    keys: int = KEYS
    """How many numbers it is given in turn. With none, each is new."""
    large: bool = False
    hit: bool = False
    """Whether no loader may run once every number has been given."""
    blocks: bool = True
    """Whether it has a blocking form."""

    def ids(self) -> Iterator[int]:
        return itertools.cycle(range(self.keys)) if self.keys else itertools.count()


def _keys(id: int, count: int) -> list[str]:
    return [f"item:{id}:{number}" for number in range(count)]


async def _cached(kit: Kit, **options: Any) -> Call:
    return kit.face(kit.function(**options))


async def _method(kit: Kit) -> Call:
    class Catalog:
        @kit.cache.cached(
            LONG_TTL,
            key="product:{tenant}:{id}",
            tags=["tenant:{tenant}", "product:{id}"],
            ignore=["self"],
        )
        async def product(self, tenant: int, id: int) -> Product:
            return kit.loaded(MODEL)

    catalog = Catalog()
    return lambda id: kit.face(catalog.product)(id % 16, id)


async def _argument(kit: Kit, make: Callable[[int], object]) -> Call:
    @kit.cache.cached(LONG_TTL)
    async def search(query: object) -> Record:
        return kit.loaded(RECORD)

    call, queries = kit.face(search), [make(id) for id in range(KEYS)]
    return lambda id: call(queries[id])


async def _dependent(kit: Kit) -> Call:
    @kit.cache.cached(LONG_TTL, key="page:{id}")
    async def page(id: int) -> Record:
        depends_on(*_keys(id, 20))
        return kit.loaded(RECORD)

    return kit.face(page)


async def _get_or_load(kit: Kit) -> Call:
    async def loader() -> Record:
        return kit.loaded(RECORD)

    call, load = kit.face(kit.cache).get_or_load, loader
    if kit.blocking:
        load = partial(kit.loaded, RECORD)
    return lambda id: call(f"product:{id}", load, ttl=LONG_TTL)


async def _cached_many(kit: Kit, count: int) -> Call:
    @kit.cache.cached_many(LONG_TTL, over="ids", key="product:{ids}")
    async def products(ids: list[int]) -> dict[int, Record]:
        return kit.loaded(dict.fromkeys(ids, RECORD))

    call = kit.face(products)
    return lambda id: call(list(range(id * count, (id + 1) * count)))


async def _helper(kit: Kit, use: Callable[[Any, int], Any]) -> Call:
    return partial(use, kit.face(kit.function()))


async def _on_cache(kit: Kit, use: Callable[[Any, int], Any], stored: Any = None) -> Call:
    if stored is not None:
        await kit.cache.set_many({f"item:{id}": stored for id in range(KEYS)}, ttl=LONG_TTL)
    return partial(use, kit.face(kit.cache))


async def _get_many(kit: Kit, count: int) -> Call:
    batches = [_keys(id, count) for id in range(KEYS if count == SMALL else 4)]
    await kit.cache.set_many(dict.fromkeys(itertools.chain(*batches), RECORD), ttl=LONG_TTL)
    call = kit.face(kit.cache).get_many
    return lambda id: call(batches[id])


async def _compare_and_set(kit: Kit) -> Call:
    for id in range(KEYS):
        await kit.cache.add(f"item:{id}", RECORD, ttl=LONG_TTL)
    call = kit.face(kit.cache).compare_and_set
    return lambda id: call(f"item:{id}", RECORD, RECORD, ttl=LONG_TTL)


async def _block(kit: Kit, enter: Callable[[Cache, int], Any]) -> Call:
    def blocking(id: int) -> None:
        with enter(kit.cache, id):
            pass

    async def awaiting(id: int) -> None:
        async with enter(kit.cache, id):
            pass

    return blocking if kit.blocking else awaiting


async def _rate_limiter(kit: Kit) -> Call:
    hit = kit.face(kit.cache.rate_limiter("api", rate=1_000_000, per=1)).hit
    return lambda id: hit(f"user:{id}")


async def _bloom(kit: Kit, use: Callable[[Any, int], Any]) -> Call:
    known = kit.cache.bloom("ids", capacity=100_000)
    await known.rebuild(range(LARGE))
    return partial(use, kit.face(known))


async def _no_io(kit: Kit, make: Callable[[Kit], Call]) -> Call:
    use = make(kit)

    async def call(id: int) -> None:
        use(id)

    return call


async def _asgi(kit: Kit, wrap: Callable[[Any, Cache], Any], size: int = 250) -> Call:
    body = b"x" * size

    async def application(scope: Any, receive: Any, send: Any) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": kit.loaded(body)})

    async def receive() -> dict[str, Any]:
        return {"type": "http.request", "body": b""}

    async def send(message: dict[str, Any]) -> None:
        if message.get("status", 200) != 200:
            raise RuntimeError(f"the response had status {message['status']}")

    app = wrap(application, kit.cache)
    scope = {"type": "http", "method": "GET", "scheme": "http", "query_string": b""}
    scope |= {"headers": [(b"host", b"shop.example")], "client": ("127.0.0.1", 1)}
    return lambda id: app(scope | {"path": f"/products/{id}"}, receive, send)


def _pages(app: Any, cache: Cache) -> Any:
    return CacheMiddleware(app, cache=cache, routes={"/products/{id}": LONG_TTL})


def _limited(app: Any, cache: Cache) -> Any:
    return RateLimitMiddleware(app, limiter=cache.rate_limiter("web", rate=1_000_000, per=1))


def _case(build: Callable[..., Awaitable[Call]], *args: Any, **settings: Any) -> Case:
    return Case(lambda kit: build(kit, *args), **settings)


def _set(value: Any, **options: Any) -> Callable[[Any, int], Any]:
    return lambda cache, id: cache.set(f"item:{id}", value, ttl=LONG_TTL, **options)


def _get(**options: Any) -> Callable[[Any, int], Any]:
    return lambda cache, id: cache.get(f"item:{id}", **options)


def _set_many(count: int) -> Callable[[Any, int], Any]:
    return lambda cache, id: cache.set_many(dict.fromkeys(_keys(id, count), RECORD), ttl=LONG_TTL)


_hit = partial(_case, hit=True)
_miss = partial(_case, keys=0)
_FEW = {"keys": 4, "large": True}
_model = partial(_cached, value=MODEL, returns=Product)
_rows = partial(_cached, value=[MODEL] * LARGE, returns=list[Product])

CASES = {
    "hit, simplest": _hit(_cached),
    "hit, str": _hit(partial(_cached, value="x" * 250, returns=str)),
    "hit, frozen dataclass": _hit(partial(_cached, value=frozen(1), returns=FrozenProduct)),
    "hit, model": _hit(_model),
    "hit, method with two tags and a model": _hit(_method),
    "hit, pydantic argument": _hit(
        _argument, lambda id: Query(text="tea", page=id, categories=["kitchen", "sale"])
    ),
    "hit, argument of 1,000 numbers": _hit(
        _argument, lambda id: list(range(id, id + LARGE)), **_FEW
    ),
    "hit, automatic key": _hit(partial(_cached, key=None)),
    "hit, automatic key over many ids": _hit(partial(_cached, key=None), keys=MANY_KEYS),
    "hit, template over many ids": _hit(_cached, keys=MANY_KEYS),
    "hit, 20 dependencies": _hit(_dependent),
    "hit, 100 KB": _hit(partial(_cached, value=BIG), **_FEW),
    "hit, 100 KB compressed": _hit(partial(_cached, value=BIG, compress=True), **_FEW),
    "hit, 1,000 models": _hit(_rows, **_FEW),
    "miss, simplest": _miss(_cached),
    "miss, method with two tags and a model": _miss(_method),
    "miss, 20 dependencies": _miss(_dependent),
    "miss, 100 KB": _miss(partial(_cached, value=BIG), large=True),
    "miss, 1,000 models": _miss(_rows, large=True),
    "get_or_load, hit": _hit(_get_or_load),
    "get_or_load, miss": _miss(_get_or_load),
    "cached_many, 10 hits": _hit(_cached_many, SMALL),
    "cached_many, 1,000 hits": _hit(_cached_many, LARGE, **_FEW),
    "cached_many, 10 misses": _miss(_cached_many, SMALL),
    "cached_many, 1,000 misses": _miss(_cached_many, LARGE, large=True),
    "f.set": _case(_helper, lambda f, id: f.set(RECORD, id)),
    "f.refresh": _case(_helper, lambda f, id: f.refresh(id)),
    "f.invalidate": _case(_helper, lambda f, id: f.invalidate(id)),
    "f.invalidate_all": _case(_helper, lambda f, id: f.invalidate_all()),
    "f.uncached": _case(_helper, lambda f, id: f.uncached(id)),
    "f.key": _case(_no_io, lambda kit: kit.function().key, blocks=False),
    "KeyTemplate.render": _case(
        _no_io,
        lambda kit: partial(lambda key, id: key.render({"id": id}), KeyTemplate("product:{id}")),
        blocks=False,
    ),
    "get": _case(_on_cache, _get(), RECORD),
    "get, absent": _case(_on_cache, _get()),
    "get, model": _case(_on_cache, _get(type=Product), MODEL),
    "get, 100 KB": _case(_on_cache, _get(), BIG, **_FEW),
    "get_many, 10 keys": _case(_get_many, SMALL),
    "get_many, 1,000 keys": _case(_get_many, LARGE, **_FEW),
    "set": _case(_on_cache, _set(RECORD)),
    "set, model": _case(_on_cache, _set(MODEL)),
    "set, two tags": _case(_on_cache, _set(RECORD, tags=["products", "sale"])),
    "set, durable": _case(_on_cache, _set(RECORD, durable=True)),
    "set, 100 KB": _case(_on_cache, _set(BIG), **_FEW),
    "set_many, 10 keys": _case(_on_cache, _set_many(SMALL)),
    "set_many, 1,000 keys": _case(_on_cache, _set_many(LARGE), **_FEW),
    "incr": _case(_on_cache, lambda cache, id: cache.incr(f"count:{id}", ttl=LONG_TTL)),
    "add": _miss(_on_cache, lambda cache, id: cache.add(f"item:{id}", RECORD, ttl=LONG_TTL)),
    "compare_and_set": _case(_compare_and_set),
    "invalidate": _case(_on_cache, lambda cache, id: cache.invalidate(f"item:{id}")),
    "invalidate, 1,000 keys": _case(
        _on_cache, lambda cache, id: cache.invalidate(*_keys(id, LARGE)), **_FEW
    ),
    "invalidate_tags": _case(_on_cache, lambda cache, id: cache.invalidate_tags(f"tag:{id}")),
    "invalidate_tags, 1,000 tags": _case(
        _on_cache, lambda cache, id: cache.invalidate_tags(*_keys(id, LARGE)), **_FEW
    ),
    "invalidating": _case(_block, lambda cache, id: cache.invalidating(f"item:{id}")),
    "clear": _case(_on_cache, lambda cache, id: cache.clear()),
    "inspect": _case(_on_cache, lambda cache, id: cache.inspect(f"item:{id}"), RECORD),
    "stats": _case(_no_io, lambda kit: lambda id: kit.cache.stats(), blocks=False),
    "status": _case(_no_io, lambda kit: lambda id: kit.cache.status(), blocks=False),
    "lock": _miss(_block, lambda cache, id: cache.lock(f"job:{id}")),
    "rate_limiter.hit": _case(_rate_limiter),
    "bloom.add": _case(_bloom, lambda known, id: known.add(id)),
    "bloom.add, 1,000 items": _case(_bloom, lambda known, id: known.add(*range(LARGE)), **_FEW),
    "bloom.might_contain": _case(_bloom, lambda known, id: known.might_contain(id)),
    "bloom.might_contain_many, 1,000 items": _case(
        _bloom, lambda known, id: known.might_contain_many(range(LARGE)), **_FEW
    ),
    "CacheMiddleware, hit": _hit(_asgi, _pages, blocks=False),
    "CacheMiddleware, hit of 100 KB": _hit(_asgi, _pages, 100_000, blocks=False, **_FEW),
    "CacheMiddleware, miss": _miss(_asgi, _pages, blocks=False),
    "RateLimitMiddleware": _case(_asgi, _limited, blocks=False),
}
