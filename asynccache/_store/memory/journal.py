"""The journal of recent changes, in memory."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from asynccache._keys.names import family_tag
from asynccache._store.memory.table import Table
from asynccache._store.protocols import JOURNAL_CAPACITY, Unchanged
from asynccache._support.clock import monotonic
from asynccache._support.errors import CacheError, CacheUnavailable


class MemoryJournal:
    """Shared by all loops and threads. Its times are real, also where a test moves the clock."""

    wide_tag = staticmethod(family_tag)

    def __init__(self, table: Table) -> None:
        self._table = table
        self._capacity = min(JOURNAL_CAPACITY, table.max_size // 4096)
        self._changed: OrderedDict[int, float] = OrderedDict()
        """By the hash of a name."""
        self._forgot_at = -math.inf

    def log(self, tag: bytes) -> None:
        """Note a change, and delete the wide tag. The table must have been entered."""
        self._table.delete(wide := family_tag(tag))
        for key in (hash(tag), hash(wide)):
            self._changed[key] = monotonic()
            self._changed.move_to_end(key)
        while len(self._changed) > self._capacity:
            self._forgot_at = self._changed.popitem(last=False)[1]

    def must_open(self, name: bytes) -> bool:
        return False

    async def open_all(self, progressed: Callable[[], object]) -> None:
        """It is never lost."""

    def mark(self) -> None:
        """It has no other clock."""

    async def check(self, mark: Any, rows: Sequence[Unchanged]) -> list[bool | CacheError]:
        try:
            with self._table:
                changed, forgot_at = self._changed, self._forgot_at
                return [changed.get(hash(tag), forgot_at) < since for _, tag, since in rows]
        except CacheUnavailable as error:
            return [error] * len(rows)
