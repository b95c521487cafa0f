"""How one function's results are loaded and kept."""

import os
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from asynccache._keys.binding import Arguments, Keywords
from asynccache._keys.names import Tags
from asynccache._store.protocols import Life
from asynccache._support import checks
from asynccache._support.errors import Unserializable
from asynccache._support.events import Meter
from asynccache._values.codec import Serializer


@dataclass(slots=True)
class Expiry:
    ttl: float | Callable[[Any], checks.Duration]
    none_ttl: float | None = None
    """None treats a `None` result like any other."""
    jitter: float = 0.0
    stale_for: float = 0.0
    stale_if_error: float = 0.0

    def life_of(self, value: Any) -> Life | None:
        """How long to keep a result, or None if it is not to be stored."""
        ttl, grace = self.ttl, max(self.stale_for, self.stale_if_error)
        if value is None and self.none_ttl is not None:
            # Never served stale: lookups of made-up ids must not fill the store for long.
            ttl, grace = self.none_ttl if callable(ttl) else min(ttl, self.none_ttl), 0.0
        elif callable(ttl):
            ttl = min(checks.as_seconds("The result of ttl", ttl(value)), checks.LONGEST)
        if ttl <= 0:
            return None
        ttl *= 1 - self.jitter * _random.random()
        return Life(ttl, ttl + grace)


_random = random.Random()  # Not the shared generator, which the application may have seeded.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_random.seed)


@dataclass(slots=True)
class Policy:
    loader: Callable[..., Awaitable[Any]]
    serializer: Serializer
    meter: Meter
    expiry: Expiry
    detach: bool
    load_timeout: float | None
    """None leaves it to the cache; `math.inf` is no limit."""
    exists: Callable[..., Any] | None = None
    fallback: Callable[..., Any] | None = None
    snapshot: Callable[[Arguments, Keywords], tuple[Arguments, Keywords]] | None = None

    def serves_stale_on(self, error: BaseException, expired_for: float) -> bool:
        return expired_for < self.expiry.stale_if_error and type(error) is not Unserializable


class Request(NamedTuple):
    """One call that the cache could not answer with a fresh value."""

    policy: Policy
    name: bytes
    tags: Tags
    args: Arguments
    kwargs: Keywords
