"""Describing an entry to a person. Its value is never decoded."""

from dataclasses import dataclass
from typing import Literal

from asynccache._core.driver import Driver
from asynccache._core.reads import Fresh, Stale, Unavailable
from asynccache._keys.names import UNTAGGED, Tags, text_of
from asynccache._store.protocols import Store
from asynccache._support.tokens import place_of
from asynccache._values.entry import parse


@dataclass(frozen=True, slots=True)
class EntryInfo:
    """What `Cache.inspect` finds under a key."""

    state: Literal["fresh", "stale", "invalid", "absent"]
    """An invalid entry is damaged or was invalidated by tag, and is only waiting to expire."""
    fresh_for: float | None
    """Seconds until it expires; negative once it has."""
    size: int
    """Bytes in the store."""
    tags: tuple[str, ...]
    loading: str | None
    """The host and process id of whoever is loading it."""


async def inspect_entry(store: Store, driver: Driver, name: bytes) -> EntryInfo:
    loading = place_of(await store.leases.holders(name)) or None
    (found,) = await driver.reader.read({name: UNTAGGED}, None)
    if isinstance(found, Unavailable):
        raise found.error()
    entry, size = parse(found.raw), len(found.raw)
    names = Tags.from_label(entry.label).names if entry else ()
    tags = tuple(text_of(tag) for tag in names if tag.startswith(b"t:"))
    if isinstance(found, Fresh):
        return EntryInfo("fresh", found.fresh_for, size, tags, loading)
    if isinstance(found, Stale):
        return EntryInfo("stale", found.expired_at - driver.clock(), size, tags, loading)
    return EntryInfo("invalid" if found.raw else "absent", None, size, tags, loading)
