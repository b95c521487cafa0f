"""The local tier: copies of entries in this process, with a bounded age."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from asynccache._core import context
from asynccache._core.eviction import BoundedMap
from asynccache._keys.names import ANY_CHANGE, EVERYTHING, Tags, is_entry
from asynccache._support import checks
from asynccache._values.codec import ABSENT, Serializer
from asynccache._values.entry import Packed
from asynccache._values.wrappers import expanded

_current = context.current.get

_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})
_OVERHEAD = 500
"""About what Python's objects add to one copy, in bytes."""
_MAX_DROPS = 50_000


@dataclass(frozen=True, kw_only=True)
class LocalTier:
    """Settings for a tier of copies in each process, in front of Redis.

    Another process's change normally reaches it within milliseconds, and always within
    `max_staleness`.
    """

    max_entries: int = 10_000
    max_bytes: int = 64 * 2**20
    max_staleness: checks.Duration = 5

    def __post_init__(self) -> None:
        checks.count("max_entries", self.max_entries)
        checks.count("max_bytes", self.max_bytes)
        checks.seconds("max_staleness", self.max_staleness)


class ReadVersion(NamedTuple):
    """The moment before a read or load began."""

    time: float
    drops: int


@dataclass(slots=True)
class Copy:
    value: Packed
    tags: Tags
    expires: float
    checked: int
    """No drop up to this number applies to it."""
    size: int
    used: bool = False
    shared: Any = None
    """The decoded value, if nobody can change it."""
    shared_by: Serializer | None = None


class LocalCache:
    """Shared by all loops and threads.

    Drops are numbered and remembered for `max_staleness`. That keeps a read from filling the tier
    with a value that was dropped while it was under way:

        reader: version, read the old value ......... put (refused: dropped since then)
        writer:                               drop

    It also spares an index by tag, since a copy's tags are checked when it is next asked for.
    """

    def __init__(self, settings: LocalTier, clock: Callable[[], float], cache: object) -> None:
        self._cache = cache
        self._clock = clock
        self._max_staleness = checks.seconds("max_staleness", settings.max_staleness)
        self._map: BoundedMap[Copy] = BoundedMap(settings.max_entries, settings.max_bytes)
        self._items = self._map.items
        self._lock = threading.Lock()
        self._drops = 0
        self._last_tag_drop = 0
        self._watches_keys = False
        """Some copy has depended on an entry, so the drop of an entry is like that of a tag."""
        self._forgotten = 0
        """Drops up to this number may be missing from `_dropped`."""
        self._dropped: OrderedDict[bytes, ReadVersion] = OrderedDict()

    def serve(self, name: bytes, tags: Tags, serializer: Serializer, adopt: bool = False) -> Any:
        """The value of a copy that may be used, or `ABSENT`. This is all of a local hit."""
        copy = self._items.get(name)
        if copy is None or copy.expires <= self._clock():
            return ABSENT
        if copy.tags is not tags and not copy.tags.covers(tags):
            return ABSENT
        # A loader skips local copies: what it reads from one would be stored for a whole ttl.
        if (within := _current()) and (within.in_loader() or within.bypasses(self._cache)):
            return ABSENT
        if copy.checked < self._last_tag_drop:
            with self._lock:
                if self._dropped_since(copy.checked, copy.tags.watched):
                    return ABSENT
                copy.checked = self._drops
        copy.used = True
        if copy.shared_by is serializer:
            return copy.shared
        encoding, fingerprint, payload = copy.value
        value = serializer.read(encoding, fingerprint, payload, adopt)
        if type(value) in _IMMUTABLE and not (adopt or copy.shared_by):
            copy.shared = value
            copy.shared_by = serializer
        return value

    def version(self) -> ReadVersion:
        return ReadVersion(self._clock(), self._drops)

    def put(
        self, name: bytes, value: Packed, tags: Tags, version: ReadVersion, fresh_until: float
    ) -> None:
        value, expires = expanded(value), min(version.time + self._max_staleness, fresh_until)
        size = len(value.payload) + len(name) + 2 * len(tags.label) + _OVERHEAD
        with self._lock:
            if version.drops >= self._forgotten and not self._dropped_since(
                version.drops, (name, *tags.watched)
            ):
                self._watches_keys |= tags.watched is not tags.names
                self._map.put(name, Copy(value, tags, expires, self._drops, size))

    def drop(self, names: Iterable[bytes]) -> None:
        """Drop entries and tags by name."""
        with self._lock:
            self._drops += 1
            version = self.version()
            self._dropped[ANY_CHANGE] = version
            self._dropped.move_to_end(ANY_CHANGE)
            if self._watches_keys:
                self._last_tag_drop = version.drops
            for name in names:
                self._dropped[name] = version
                self._dropped.move_to_end(name)
                if is_entry(name):
                    self._map.remove(name)
                else:
                    self._last_tag_drop = version.drops
                    if name == EVERYTHING:
                        self._map.clear()
            self._forget(version.time - self._max_staleness)

    def _dropped_since(self, number: int, names: Iterable[bytes]) -> bool:
        dropped = self._dropped
        return any(name in dropped and dropped[name].drops > number for name in names)

    def _forget(self, before: float) -> None:
        """Copies older than `before` have expired, so drops that old no longer matter."""
        while self._dropped:
            name, version = next(iter(self._dropped.items()))
            if version.time >= before:
                if len(self._dropped) <= _MAX_DROPS:
                    return
                if self._watches_keys or not is_entry(name):  # It may apply to any copy.
                    self._map.clear()
            del self._dropped[name]
            self._forgotten = version.drops
