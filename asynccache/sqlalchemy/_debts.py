"""Invalidations that are owed to caches, and their delivery."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from sqlalchemy.util import concurrency

from asynccache import Cache, CacheUnavailable, KeyTemplate, Misconfigured
from asynccache._sql.tags import bounded

log = logging.getLogger("asynccache")

Tag: TypeAlias = str | KeyTemplate


@dataclass
class _Debt:
    keys: set[str] = field(default_factory=set)
    tags: set[Tag] = field(default_factory=set)
    most: int = 1000
    """The number of tags at which to look for some that can be widened."""


class Debts(dict[Cache, _Debt]):
    def owe(self, cache: Cache, keys: Iterable[str], tags: Iterable[Tag]) -> None:
        debt = self.get(cache) or self.setdefault(cache, _Debt())
        debt.keys.update(keys)
        debt.tags.update(tags)
        if len(debt.tags) > debt.most:
            texts = {tag for tag in debt.tags if isinstance(tag, str)}
            debt.tags = (debt.tags - texts) | bounded(texts)
            debt.most = max(debt.most, 2 * len(debt.tags))

    def add(self, *others: "Debts") -> "Debts":
        for other in others:
            for cache, debt in other.items():
                self.owe(cache, debt.keys, debt.tags)
        return self

    def take(self, wanted: Callable[[Cache], bool]) -> "Debts":
        return Debts({cache: self.pop(cache) for cache in list(self) if wanted(cache)})

    def deliver(self) -> None:
        """Confirm or queue each. The data is committed, so a fault must not look like failure."""
        try:
            while self:
                cache, debt = self.popitem()
                try:
                    if _can_await():
                        concurrency.await_only(_invalidate(cache, debt))
                    else:
                        cache.invalidate_sync(*debt.keys, tags=debt.tags)
                except CacheUnavailable:
                    pass  # It stays queued, and the cache has logged the outage.
                except Exception as error:
                    why = error if isinstance(error, Misconfigured) else type(error).__name__
                    log.error("A commit's invalidations were not delivered: %s", why)
        finally:
            while self:  # Left by a cancellation.
                cache, debt = self.popitem()
                cache.invalidate_soon(*debt.keys, tags=debt.tags)


def _can_await() -> bool:
    """True under an `AsyncSession` or `AsyncConnection`, whose caller can wait without blocking."""
    try:
        return concurrency.in_greenlet()
    except (ImportError, ValueError):  # SQLAlchemy's ways to say that greenlet is not installed.
        return False


async def _invalidate(cache: Cache, debt: _Debt) -> None:
    async with cache.invalidating(*debt.keys, tags=debt.tags):
        pass  # Its exit sends keys and tags together, and survives cancellation.
