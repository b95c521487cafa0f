"""Reading an entry, and deciding whether it may be used."""

import math
from typing import Any, NamedTuple

from asynccache._core.local import Mark
from asynccache._core.process import Process
from asynccache._keys.names import EVERYTHING, Tags, Values
from asynccache._store.protocols import EntryStore
from asynccache._support.errors import CacheUnavailable
from asynccache._values.codec import ABSENT, Serializer
from asynccache._values.entry import HEAD_SIZE, Entry, Packed, open_stamped, parse


class Found(NamedTuple):
    expired_for: float
    """Negative while the entry is fresh, and infinite if there is no usable one."""
    value: Any
    raw: bytes
    """What was stored, usable or not."""

    @property
    def head(self) -> bytes:
        return self.raw[:HEAD_SIZE]

    @property
    def fresh_entry(self) -> Entry | None:
        return parse(self.raw) if self.expired_for < 0 else None


NOTHING = Found(math.inf, None, b"")
UNREADABLE = Found(math.inf, None, b"")
"""Nothing either, but because of an outage or a queued invalidation."""


class Lookup:
    def __init__(self, process: Process, entries: EntryStore) -> None:
        self._entries = entries
        self._age = entries.age
        self._pending = process.pending
        self._copies = process.copies

    async def find(
        self, name: bytes, tags: Tags, serializer: Serializer | None, adopt: bool = False
    ) -> Found:
        """What the store holds, read after this call began. With no serializer, undecoded.

        An entry counts only if it carries all of `tags`, or invalidating one would not reach it.
        With `adopt`, plain JSON counts even if it was written for another type.
        """
        # The mark comes first: another thread queues an invalidation, and then drops the copies.
        mark = self._copies.mark() if self._copies else None
        if self._pending.debts and self._pending.blocks(name, tags):
            return UNREADABLE
        try:
            values = await self._entries.read(name, tags.wanted)
        except CacheUnavailable:
            return UNREADABLE
        found = self.judge(values, name, tags, serializer, mark, adopt)
        return await self.find(name, found, serializer, adopt) if isinstance(found, Tags) else found

    def judge(
        self,
        values: Values,
        name: bytes,
        tags: Tags,
        serializer: Serializer | None,
        mark: Mark | None,
        adopt: bool = False,
    ) -> Found | Tags:
        """What was read. If the entry carries more tags than were read with it, those instead."""
        if not (raw := values[name]):
            return NOTHING
        stamp = tags.label
        for tag in tags.names:
            stamp += values[tag] or b""
        if (opened := open_stamped(raw, stamp)) is None:
            entry = parse(raw)
            carried = Tags.from_label(entry.label) if entry else tags
            more = carried.label != tags.label and carried.covers(tags)
            return carried if more else _rejected(raw)
        fresh_until, encoding, fingerprint, payload = opened
        if (age := self._age(name, values[EVERYTHING] or b"", fresh_until)) == math.inf:
            return _rejected(raw)
        value = serializer and serializer.read(encoding, fingerprint, payload, adopt)
        if value is ABSENT:
            return _rejected(raw)
        if mark and self._copies and age < 0:
            self._copies.put(name, Packed(encoding, fingerprint, payload), tags, mark, -age)
        return _new(Found, (age, value, raw))


def unreadable() -> CacheUnavailable:
    return CacheUnavailable(
        "Redis is unavailable, or has yet to confirm an invalidation of this key"
    )


def _rejected(raw: bytes) -> Found:
    return Found(math.inf, None, raw)


_new = tuple.__new__  # Skips the named tuple's Python-level constructor, on every hit.
