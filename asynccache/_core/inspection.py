"""Describing an entry to a person. Its value is never decoded."""

import math
from dataclasses import dataclass
from typing import Literal

from asynccache._core.load import Loads
from asynccache._core.lookup import UNREADABLE, unreadable
from asynccache._keys.names import UNTAGGED, Tags, is_implicit, text_of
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


async def inspect_entry(loads: Loads, name: bytes) -> EntryInfo:
    holder = await loads.store.leases.holder(name)
    loading = place_of(holder.holder) if holder else None
    found = await loads.lookup.find(name, UNTAGGED, None)
    entry = parse(found.raw)
    names = Tags.from_label(entry.label).names if entry else ()
    tags = tuple(text_of(tag) for tag in names if not is_implicit(tag))
    if (age := found.expired_for) != math.inf:
        return EntryInfo("fresh" if age < 0 else "stale", -age, len(found.raw), tags, loading)
    if found is UNREADABLE:
        raise unreadable()
    return EntryInfo("invalid" if found.raw else "absent", None, len(found.raw), tags, loading)
