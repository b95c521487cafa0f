"""Keeping the values of two versions of a program in one entry, while a deploy runs both.

    old worker:  stores A
    new worker:  cannot use A, claims, loads B, reads A again, stores B and A

Being one entry, it goes with one invalidation, whoever sends that. A is read again under the lease:
if an invalidation follows, the lease or a tag's version is gone, and the fill fails as any would.
"""

from asynccache._core.dependencies import MOST_DEPENDENCIES
from asynccache._core.reads import Fresh, Reader
from asynccache._core.results import Loaded
from asynccache._core.waiters import Load
from asynccache._keys.names import DURABLE, UNTAGGED, Tags, is_implicit
from asynccache._store.versions import by_tag
from asynccache._support.errors import CacheError
from asynccache._values.codec import ABSENT
from asynccache._values.entry import parse
from asynccache._values.wrappers import MOST_SHAPES, several, shapes_in

_MOST_TAGS = 2 * MOST_DEPENDENCIES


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
        theirs = by_tag(Tags.from_label(entry.label), entry.versions)
        own = by_tag(load.tags_of(name), lease.versions)
        if others and len(both.payload) <= max_size and _can_share(load.entries[name], theirs, own):
            fresh, kept = result.ttls[name]
            sooner, versions = min(fresh, found.fresh_for), own | theirs
            result.values[name], result.ttls[name] = both, (sooner, kept - fresh + sooner)
            load.tags = load.tags or {}
            tags = load.tags[name] = Tags(versions)
            load.leases[name] = lease._replace(versions=b"".join(map(versions.get, tags.names)))  # type: ignore[arg-type]


def _can_share(named: Tags, theirs: dict[bytes, bytes], own: dict[bytes, bytes]) -> bool:
    """The entry will carry the tags of both, so they must agree on each one's version.

    An entry that was not written by the same function, as its implicit tags show, is replaced.
    """
    same_function = all(tag in theirs for tag in named.names if is_implicit(tag))
    agree = all(own.get(tag, version) == version for tag, version in theirs.items())
    return same_function and agree and DURABLE not in theirs and len(own | theirs) <= _MOST_TAGS
