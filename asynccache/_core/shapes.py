"""Keeping the values of two versions of a program in one entry, while a deploy runs both.

    old worker:  stores A
    new worker:  cannot use A, claims, loads B, reads A again, stores B and A

Being one entry, it goes with one invalidation, whoever sends that. A is read again under the lease:
if an invalidation follows, the lease or a tag's version is gone, and the fill fails as any would.
"""

from asynccache._core.reads import Fresh, Reader
from asynccache._core.results import Loaded
from asynccache._core.waiters import Load
from asynccache._keys.names import UNTAGGED, Tags, is_implicit
from asynccache._store.versions import SIZE
from asynccache._support.errors import CacheError
from asynccache._values.codec import ABSENT
from asynccache._values.entry import Entry, parse
from asynccache._values.wrappers import MOST_SHAPES, several, shapes_in


async def keep_other_shapes(load: Load, reader: Reader, max_size: int) -> None:
    """Add to a load's result the fresh values that are stored for other shapes of its type."""
    if not isinstance(result := load.result, Loaded):
        return
    names = list(load.owner.other_shapes & load.leases.keys() & result.ttls.keys())
    try:
        stored = await reader.read(dict.fromkeys(names, UNTAGGED), None)
    except CacheError:  # The fill meets it too, and reports it.
        return
    for name, found in zip(names, stored, strict=True):
        entry, lease = parse(found.raw), load.leases.get(name)
        if not (isinstance(found, Fresh) and entry and lease):
            continue
        others = [
            shape
            for shape in shapes_in(entry.value)
            if result.serializer.read(*shape, False) is ABSENT
        ]
        both = several([result.values[name], *others][:MOST_SHAPES])
        valid = _stays_valid(entry, load.entries[name], lease.versions)
        if others and valid and len(both.payload) <= max_size:
            fresh, kept = result.ttls[name]
            sooner = min(fresh, found.fresh_for)
            result.values[name], result.ttls[name] = both, (sooner, kept - fresh + sooner)


def _stays_valid(entry: Entry, tags: Tags, versions: bytes) -> bool:
    """Whether all that would invalidate the entry also invalidates one with these tags.

    An entry that was not written by the same function, as its implicit tags show, is replaced.
    """
    old, new = _by_tag(Tags.from_label(entry.label), entry.versions), _by_tag(tags, versions)
    return old.items() <= new.items() and not any(map(is_implicit, new.keys() - old.keys()))


def _by_tag(tags: Tags, versions: bytes) -> dict[bytes, bytes]:
    return {name: versions[at * SIZE : (at + 1) * SIZE] for at, name in enumerate(tags.names)}
