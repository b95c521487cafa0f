"""Writes that depend on what is stored. They are sent once, and raise unless Redis confirms."""

import asyncio
import re
from contextlib import suppress
from typing import Any

from asynccache._core.lease import tag_life
from asynccache._core.load import Loads
from asynccache._core.lookup import UNREADABLE, Found, unreadable
from asynccache._keys.names import UNTAGGED, Tags
from asynccache._store.protocols import Life
from asynccache._values.codec import PLAIN, Serializer, serializer_for
from asynccache._values.entry import Packed, pack_body
from asynccache._values.fidelity import Differs, compare

LARGEST = 2**53 - 1
"""Lua's numbers are exact up to here."""


class Atomics:
    """Each reads and checks the entry here, where its tags can be, then has the store act only if
    the entry is still that one. If it is not, nothing has changed, and it starts over.
    """

    def __init__(self, loads: Loads) -> None:
        self._loads = loads
        self._process = loads.process
        self._entries = loads.store.entries

    async def add(self, name: bytes, value: Packed, ttl: float) -> bool:
        while (found := await self._read(name)).expired_for >= 0:
            if await self._swap(name, found, value, ttl):
                return True
        return False

    async def compare_and_set(
        self, name: bytes, expected: Any, serializer: Serializer, value: Packed, ttl: float
    ) -> bool:
        while _holds(found := await self._read(name, serializer), expected):
            if await self._swap(name, found, value, ttl):
                return True
        return False

    async def increment(self, name: bytes, by: int, ttl: float) -> int:
        while True:
            found = await self._read(name)
            entry = found.fresh_entry
            if entry is None:
                if await self._swap(name, found, serializer_for(None).pack(by), ttl):
                    return by
                continue
            encoding, _, payload = entry.value
            if encoding != PLAIN or not re.fullmatch(rb"-?\d+", payload):
                raise TypeError("incr needs a key that holds an int, or nothing")
            if max(abs(int(payload)), abs(int(payload) + by)) > LARGEST:
                raise OverflowError("A counter must stay between -(2**53 - 1) and 2**53 - 1")
            try:
                total = await self._entries.increment(name, entry.label + entry.tokens, by)
            finally:
                self._changed(name)
            if total is not None:
                return total

    async def _read(self, name: bytes, serializer: Serializer | None = None) -> Found:
        process, find = self._process, self._loads.lookup.find
        found = await find(name, UNTAGGED, serializer, adopt=True)
        if found is UNREADABLE and not process.breakers.down:
            # A queued invalidation would undo this write, so it goes first.
            await asyncio.to_thread(process.courier.flush)
            found = await find(name, UNTAGGED, serializer, adopt=True)
        if found is UNREADABLE:
            raise unreadable()
        return found

    async def _swap(self, name: bytes, found: Found, value: Packed, ttl: float) -> bool:
        """An entry that is replaced passes on its tags."""
        if len(value.payload) > (limit := self._process.settings.max_value_size):
            raise ValueError(f"The value is larger than max_value_size ({limit} bytes)")
        old = found.fresh_entry
        tags = Tags.from_label(old.label) if old else UNTAGGED
        keep = tag_life(ttl, self._process.settings.load_lease)
        tokens = await self._entries.stamp(name, tags, keep)
        if old and old.tokens != tokens:
            return False
        try:
            body = pack_body(value, tags.label, tokens)
            return await self._entries.put(name, body, Life(ttl, ttl), found.head)
        finally:
            self._changed(name)

    def _changed(self, name: bytes) -> None:
        self._process.drop_copies([name])
        self._loads.revoke([name])


def _holds(found: Found, expected: Any) -> bool:
    """Whether `get` would give the expected value, which is None for no entry."""
    value = found.value if found.expired_for < 0 else None
    with suppress(Differs):
        if not compare(expected, value):  # Identical, even if it holds a NaN or defines no `==`.
            return True
    return bool(value == expected) and isinstance(value, bool) == isinstance(expected, bool)
