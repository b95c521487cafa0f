"""Turning what a loader has read into tags of its entries.

A tag's version that is read after the load cannot show that nothing happened during it. So the
journal is asked too, and only afterwards:

    loader:  reads the old row ......... takes the version ... asks the journal ... fills
    writer:                     commits, and at any later time deletes the tag and logs that

If that is before the journal is asked, the journal tells. Otherwise the version is deleted.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from asynccache._core.context import Reads
from asynccache._core.waiters import Load
from asynccache._keys.names import Tags, is_implicit, key_tag
from asynccache._store.protocols import Granted, Store, Unchanged
from asynccache._store.versions import by_tag
from asynccache._support.errors import CacheError
from asynccache._support.tasks import in_groups, in_turns

MOST_DEPENDENCIES = 1100
"""Of one entry. It is a little over a cluster's partitions, each of which has one wide tag."""
_MOST_IN_A_BATCH = 65_536
"""Each entry of a batch depends on all that the one run has read."""
_ALWAYS_ALLOWED = 32


def tags_with(
    reads: Reads, entries: dict[bytes, Tags], wide_tag: Callable[[bytes], bytes]
) -> tuple[dict[bytes, Tags], dict[bytes, float]] | None:
    """Each entry's tags and dependencies, and the moment from which each dependency counts.

    None if there are too many even when they are widened.
    """
    tags = reads.tags.copy()
    if len(entries) == 1:
        tags.pop(key_tag(next(iter(entries))), None)
    most = max(_ALWAYS_ALLOWED, min(MOST_DEPENDENCIES, _MOST_IN_A_BATCH // len(entries)))
    if len(tags) > most and len(tags := _widened(tags, most, wide_tag)) > most:
        return None
    whole = {own: Tags([*own.names, *tags]) for own in set(entries.values())}
    return {name: whole[own] for name, own in entries.items()}, tags


def _widened(
    tags: dict[bytes, float], most: int, wide_tag: Callable[[bytes], bytes]
) -> dict[bytes, float]:
    """The largest groups are each replaced by a tag that goes when any of the group does."""
    groups: dict[bytes, list[bytes]] = defaultdict(list)
    for tag in tags:
        if not is_implicit(tag):
            groups[tag if tag.startswith(b"w:") else wide_tag(tag)].append(tag)
    for wide, group in sorted(groups.items(), key=lambda item: -len(item[1])):
        if len(tags) > most:
            tags[wide] = min(map(tags.pop, group))
    return tags


async def confirm(
    load: Load, reads: Reads, moments: dict[bytes, float], store: Store, keep: float
) -> dict[bytes, bool | CacheError]:
    """Give each lease the versions of all its entry's tags.

    Returns the entries for which something has changed too late, or a server did not answer.
    """
    refused: dict[bytes, bool | CacheError] = {}

    async def stamp(names: Sequence[bytes]) -> list[bytes | CacheError]:
        return await store.entries.stamp(names, list(map(load.tags_of, names)), keep)

    names = list(load.leases)
    for name, versions in zip(names, await in_groups(stamp, names), strict=True):
        if isinstance(versions, CacheError):
            refused[name] = versions
        elif lease := load.leases.get(name):
            claimed = by_tag(load.entries[name], lease.versions)
            if not claimed.items() <= by_tag(load.tags_of(name), versions).items():
                refused[name] = False
            load.leases[name] = Granted(versions, lease.failures)

    async for rows in in_turns(_questions(load, reads, moments)):
        for (name, _, _), unchanged in zip(
            rows, await store.journal.check(load.mark, rows), strict=True
        ):
            if unchanged is not True:
                refused[name] = unchanged
    return refused


def _questions(load: Load, reads: Reads, moments: dict[bytes, float]) -> Iterable[Unchanged]:
    for name in list(load.leases):
        for tag, moment in moments.items():
            yield name, tag, min(moment, reads.data_from)
        own: Sequence[bytes] = key_tag(name), *load.entries[name].names
        for tag in own if reads.data_from < load.since else ():
            yield name, tag, reads.data_from
