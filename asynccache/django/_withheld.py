"""Values that a backend is given in a transaction with uncommitted writes, and that may show them.

Redis gets a marker, which is a miss for all but that transaction. The commit swaps it for the
value. If it is gone by then, somebody has changed the key meanwhile, perhaps to the rows as they
were before the commit, and the key is invalidated instead.
"""

import logging
import os
from collections.abc import Collection

from asynccache import Cache, CacheUnavailable
from asynccache.django._link import uncommitted

log = logging.getLogger("asynccache")

MARKER_LASTS = 86_400.0
FILL_LASTS = 60.0
"""The marker of a value that can be made again. After a rollback it is in the way for this long."""
_MARKER = b"withheld:"
_CLAIM = _MARKER + b"added:"
"""The marker of an `add`, which keeps the key from other `add`s as its value would."""


def is_marker(stored: object) -> bool:
    return isinstance(stored, bytes) and stored.startswith(_MARKER)


def is_claim(stored: object) -> bool:
    return isinstance(stored, bytes) and stored.startswith(_CLAIM)


def new_marker(*, claims: bool = False) -> bytes:
    return (_CLAIM if claims else _MARKER) + os.urandom(16)


class Withheld:
    def __init__(
        self, cache: Cache, key: str, marker: bytes, stored: int | bytes, ttl: float
    ) -> None:
        self.marker, self.stored, self.ttl = marker, stored, ttl
        self._cache, self._key = cache, key
        self._undone = {transaction: transaction.undone for transaction in uncommitted()}
        for transaction in self._undone:
            transaction.after_commit[cache, key] = self

    @property
    def is_intact(self) -> bool:
        """Nothing that it may show has been rolled back."""
        return all(transaction.undone == count for transaction, count in self._undone.items())

    def __call__(self) -> None:
        """The data is committed, so a fault must not look like failure."""
        cache, key = self._cache, self._key
        if self.is_intact and any(transaction.wrote for transaction in self._undone):
            return  # Another database has yet to commit.
        try:
            swap = cache.sync.compare_and_set
            swapped = self.is_intact and swap(key, self.marker, self.stored, ttl=self.ttl)
            if not (swapped or is_claim(self.marker)):  # That may be a lock, and now another's.
                cache.sync.invalidate(key)
        except Exception as error:
            cache.invalidate_soon(key)
            if not isinstance(error, CacheUnavailable):
                log.error("A value was not stored at its commit: %s", type(error).__name__)


def find(cache: Cache, key: str, marker: object) -> Withheld | None:
    for transaction in uncommitted():
        found = transaction.after_commit.get((cache, key))
        if isinstance(found, Withheld) and found.marker == marker and found.is_intact:
            return found
    return None


def forget(cache: Cache, keys: Collection[str]) -> None:
    """They are no longer to be stored, or invalidated, at the commit."""
    for transaction in uncommitted():
        for key in keys:
            transaction.after_commit.pop((cache, key), None)
