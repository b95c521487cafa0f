"""From an entry of `CACHES` to its `Cache`. Django makes a backend for each thread or request."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import redis
from django.core.cache.backends.base import InvalidCacheBackendError
from django.utils.module_loading import import_string

from asynccache import Cache
from asynccache.django._signing import Pickler

_OURS = inspect.signature(Cache).parameters.keys() - {"url"}
_NOT_OF_REDIS = {*_OURS, "serializer", "MAX_ENTRIES", "CULL_FREQUENCY"}
_SECOND_SERVER = re.compile(r"[,;]\s*(?=[\w+]+://)")
_PLAIN = ("redis://", "rediss://", "unix://")

_made: list[tuple[tuple[object, Mapping[str, Any]], tuple[Cache, Any]]] = []


def cache_and_serializer(location: Any, options: Mapping[str, Any]) -> tuple[Cache, Any]:
    """The same for all backends with these settings, so that they share connections and loads."""
    while not (found := next((made for of, made in _made if of == (location, options)), None)):
        # Of two threads that get here, both then take the first one's.
        _made.append(((location, dict(options)), (_cache(location, options), _serializer(options))))
    return found


def _cache(location: Any, options: Mapping[str, Any]) -> Cache:
    if isinstance(location, list | tuple):  # The others are replicas, which may be behind.
        location = location[0] if location else ""
    if isinstance(location, str) and re.fullmatch(r"[a-zA-Z_]\w*(\.\w+)+", location):
        try:
            location = import_string(location)
        except ImportError as error:
            raise InvalidCacheBackendError(
                f"LOCATION is no URL, and no Cache can be imported from it: {error}"
            ) from error
    own = {name: value for name, value in options.items() if name in _OURS}
    others = {name: value for name, value in options.items() if name not in _NOT_OF_REDIS}
    if isinstance(location, Cache):
        if own or others:
            raise InvalidCacheBackendError(
                f"LOCATION is a Cache, so give {min(own | others)!r} to that, and not in OPTIONS"
            )
        return location
    try:
        if isinstance(location, str):
            location = _SECOND_SERVER.split(location)[0]
        if others and isinstance(location, str) and location.startswith(_PLAIN):
            location = _pool(location, **others)
        elif others:
            others.pop("pool_class", None)
            own["redis_options"] = {**others, **(own.get("redis_options") or {})}
        return Cache(location, **own)
    except (TypeError, ValueError) as error:
        raise InvalidCacheBackendError(f"This cache's LOCATION or OPTIONS: {error}") from None


def _pool(url: str, pool_class: Any = None, parser_class: Any = None, **options: Any) -> Any:
    """As `RedisCache` would make it. A `Cache` takes only its settings."""
    kind = import_string(pool_class) if isinstance(pool_class, str) else pool_class
    pool = (kind or redis.ConnectionPool).from_url(url, **options)
    pool.connection_class(**pool.connection_kwargs)  # It refuses an option that is misspelt.
    return pool


def _serializer(options: Mapping[str, Any]) -> Any:
    given = options.get("serializer") or Pickler
    given = import_string(given) if isinstance(given, str) else given
    return given() if callable(given) else given
