"""Each library behind one interface, set up as its own documentation says.

A library is imported only in the process that measures it.
"""

import functools
import logging
import os
import platform
import resource
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from importlib.metadata import distributions, version
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import urlsplit

import orjson

from asynccache import Cache, LocalTier
from benchmarks.harness.options import BadInput, Options, choose
from benchmarks.harness.origin import LONG_TTL
from benchmarks.harness.rounds import progress
from benchmarks.harness.site import Address
from benchmarks.harness.tier import until_local

Loader: TypeAlias = Callable[[int], Awaitable[Any]]

POOL = 10_000
"""For clients whose pool raises when it runs out, as redis-py 8's does at 100 connections."""
COPIES = 10_000
"""How many entries a cache in the process holds, as asynccache's does by default."""


@dataclass(frozen=True)
class Cached:
    call: Loader
    invalidate: Callable[[int], Awaitable[object]]
    tiered: Cache | None = None
    """The cache, if it has a local tier that must be waited for."""

    async def warm_up(self, id: int) -> None:
        await self.call(id)
        if self.tiered is not None:
            await until_local(self.tiered, lambda: self.call(id))


Decorate: TypeAlias = Callable[[str, Loader], Cached]
"""Caches a loader, under keys that start with a name."""


async def _asynccache(address: Address, *, local: bool | LocalTier) -> Decorate:
    cache = Cache(address.url, namespace=address.namespace, local=local)

    def decorate(name: str, loader: Loader) -> Cached:
        call = cache.cached(LONG_TTL, key=name + ":{id}")(loader)  # type: ignore[arg-type]
        return Cached(call, call.invalidate, cache if local else None)

    return decorate


async def _cashews(address: Address, *, lock: bool = False, client_side: bool = False) -> Decorate:
    from cashews import Cache

    cache = Cache()
    cache.setup(address.url, **({"client_side": True} if client_side else {}))

    def decorate(name: str, loader: Loader) -> Cached:
        key = f"{address.namespace}:{name}:{{id}}"
        call = cache(ttl=LONG_TTL, key=key, lock=lock)(loader)
        return Cached(call, lambda id: cache.delete(key.format(id=id)))

    return decorate


async def _cachekit(address: Address, *, local: bool) -> Decorate:
    os.environ["CACHEKIT_REDIS_URL"] = address.url
    os.environ["CACHEKIT_INVALIDATION_LISTENER_ENABLED"] = str(local).lower()
    from cachekit import cache

    def decorate(name: str, loader: Loader) -> Cached:
        namespace = f"{address.namespace}-{name}"
        call = cache(ttl=LONG_TTL, namespace=namespace, l1_enabled=local)(loader)
        return Cached(call, call.ainvalidate_cache)

    return decorate


async def _aiocache(address: Address, *, stampede: bool) -> Decorate:
    from aiocache import Cache, cached, cached_stampede

    place = urlsplit(address.url)

    def decorate(name: str, loader: Loader) -> Cached:
        prefix = f"{address.namespace}:{name}:"
        call = (cached_stampede if stampede else cached)(
            ttl=LONG_TTL,
            key_builder=lambda _, id: f"{prefix}{id}",
            cache=Cache.REDIS,
            endpoint=place.hostname,
            port=place.port,
            pool_max_size=POOL,
        )(loader)
        return Cached(call, lambda id: call.cache.delete(f"{prefix}{id}"))

    return decorate


async def _async_lru(address: Address) -> Decorate:
    from async_lru import alru_cache

    def decorate(name: str, loader: Loader) -> Cached:
        call = alru_cache(maxsize=COPIES, ttl=LONG_TTL)(loader)

        async def invalidate(id: int) -> None:
            call.cache_invalidate(id)

        return Cached(call, invalidate)

    return decorate


async def _cachebox(address: Address) -> Decorate:
    import cachebox

    def decorate(name: str, loader: Loader) -> Cached:
        entries = cachebox.TTLCache(COPIES, LONG_TTL)

        async def invalidate(id: int) -> None:
            entries.pop(id, None)

        return Cached(cachebox.cached(entries)(loader), invalidate)

    return decorate


async def _vcache(address: Address) -> Decorate:
    from django.conf import settings
    from django.core.cache import caches

    backend = {"BACKEND": "django_vcache.backend.ValkeyCache", "LOCATION": address.url}
    settings.configure(CACHES={"default": backend | {"KEY_PREFIX": address.namespace}})
    cache = caches["default"]  # Django's `cache` proxy would look this up on every call.

    def decorate(name: str, loader: Loader) -> Cached:
        async def call(id: int) -> Any:  # Its aget_or_set cannot await a loader.
            if (value := await cache.aget(key := f"{name}:{id}")) is None:
                await cache.aset(key, value := await loader(id), LONG_TTL)
            return value

        return Cached(call, lambda id: cache.adelete(f"{name}:{id}"))

    return decorate


async def _glide(address: Address) -> Decorate:
    import glide

    glide.Logger.set_logger_config(glide.LogLevel.OFF)
    place = urlsplit(address.url)
    client = await glide.GlideClient.create(
        glide.GlideClientConfiguration(
            [glide.NodeAddress(place.hostname, place.port)],
            request_timeout=5000,  # As redis-py's. A storm would outlast the default of 250 ms.
            inflight_requests_limit=POOL,
        )
    )
    expiry = glide.ExpirySet(glide.ExpiryType.SEC, LONG_TTL)
    store = functools.partial(client.set, expiry=expiry)
    return _get_then_set(address, client.get, store, lambda key: client.delete([key]))


async def _redis_py(address: Address) -> Decorate:
    import redis.asyncio

    client = redis.asyncio.Redis.from_url(address.url, max_connections=POOL)
    store = functools.partial(client.set, ex=LONG_TTL)
    return _get_then_set(address, client.get, store, client.delete)


def _get_then_set(
    address: Address,
    get: Callable[[str], Awaitable[Any]],
    store: Callable[[str, bytes], Awaitable[object]],
    delete: Callable[[str], Awaitable[object]],
) -> Decorate:
    """Caching by hand, for a client that only moves bytes."""

    def decorate(name: str, loader: Loader) -> Cached:
        prefix = f"{address.namespace}:{name}:"

        async def call(id: int) -> Any:
            if (data := await get(f"{prefix}{id}")) is not None:
                return orjson.loads(data)
            value = await loader(id)
            await store(f"{prefix}{id}", orjson.dumps(value))
            return value

        return Cached(call, lambda id: delete(f"{prefix}{id}"))

    return decorate


class Peer(NamedTuple):
    package: str
    connect: Callable[[Address], Awaitable[Decorate]]


OURS = "asynccache"
OURS_LOCAL = "asynccache, local"
OURS_BOUNDED = "asynccache, max_staleness=5"
PLAIN = "redis-py"
VCACHE = "django-vcache"
GLIDE = "valkey-glide"
CACHEKIT = "cachekit"
ASYNC_LRU = "async-lru"
CACHEBOX = "cachebox"

TIERS: dict[str, bool | LocalTier] = {
    OURS: False,
    OURS_LOCAL: True,
    OURS_BOUNDED: LocalTier(max_staleness=5),
}
NEVER_STALE = (OURS, OURS_LOCAL)
_OURS = {
    name: Peer("asynccache", functools.partial(_asynccache, local=local))
    for name, local in TIERS.items()
}
WITH_COPIES = {
    OURS_LOCAL: _OURS[OURS_LOCAL],
    OURS_BOUNDED: _OURS[OURS_BOUNDED],
    "cashews, client-side": Peer("cashews", functools.partial(_cashews, client_side=True)),
    CACHEKIT: Peer("cachekit", functools.partial(_cachekit, local=True)),
    ASYNC_LRU: Peer("async-lru", _async_lru),
    CACHEBOX: Peer("cachebox", _cachebox),
}
PEERS = {
    OURS: _OURS[OURS],
    VCACHE: Peer("django-vcache", _vcache),
    GLIDE: Peer("valkey-glide", _glide),
    PLAIN: Peer("redis", _redis_py),
    "cashews": Peer("cashews", _cashews),
    "cashews, lock=True": Peer("cashews", functools.partial(_cashews, lock=True)),
    "aiocache, cached": Peer("aiocache", functools.partial(_aiocache, stampede=False)),
    "aiocache, cached_stampede": Peer("aiocache", functools.partial(_aiocache, stampede=True)),
    "cachekit, no L1": Peer("cachekit", functools.partial(_cachekit, local=False)),
    **WITH_COPIES,
}
"""First those that read Redis on every call, then those with copies in the process."""


async def connect(peer: str, address: Address) -> Decorate:
    """Set a library up, in a process that does nothing else."""
    logging.disable()  # Some log a traceback for each failed call.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2 * POOL), most))
    return await PEERS[peer].connect(address)


def chosen(options: Options) -> list[str]:
    """The peers that were asked for. With no choice made, those that are installed."""
    names = choose(PEERS, options.peers)
    missing = [name for name in names if not any(distributions(name=PEERS[name].package))]
    if missing:
        problem = f"not installed: {'; '.join(missing)}"
        if options.peers:
            raise BadInput(f"{problem}. Use `make compare`, with Python 3.12 or later")
        progress(f"left out, since {problem}")
    return [name for name in names if name not in missing]


def versions(names: Iterable[str]) -> str:
    packages = dict.fromkeys(PEERS[name].package for name in names)
    found = (f"{package} {version(package)}" for package in packages)
    return ", ".join([f"Python {platform.python_version()}", *found])
