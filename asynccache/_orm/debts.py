"""Invalidations that are owed to caches, and their delivery."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from asynccache import Cache, CacheUnavailable, KeyTemplate, Misconfigured
from asynccache._sql.tags import bounded

log = logging.getLogger("asynccache")

Tag: TypeAlias = str | KeyTemplate


@dataclass
class Debt:
    keys: set[str] = field(default_factory=set)
    tags: set[Tag] = field(default_factory=set)
    most: int = 1000
    """The number of tags at which to look for some that can be widened."""


def send_blocking(cache: Cache, debt: Debt) -> None:
    cache.invalidate_sync(*debt.keys, tags=debt.tags)


class Debts(dict[Cache, Debt]):
    def owe(self, cache: Cache, keys: Iterable[str], tags: Iterable[Tag]) -> None:
        debt = self.get(cache) or self.setdefault(cache, Debt())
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

    def deliver(self, send: Callable[[Cache, Debt], None] = send_blocking) -> None:
        """Confirm or queue each. The data is committed, so a fault must not look like failure."""
        try:
            while self:
                cache, debt = self.popitem()
                try:
                    send(cache, debt)
                except CacheUnavailable:
                    pass  # It stays queued, and the cache has logged the outage.
                except Exception as error:
                    why = error if isinstance(error, Misconfigured) else type(error).__name__
                    log.error("A commit's invalidations were not delivered: %s", why)
        finally:
            while self:  # Left by a cancellation.
                cache, debt = self.popitem()
                cache.invalidate_soon(*debt.keys, tags=debt.tags)
