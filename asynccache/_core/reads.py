"""Reading entries, and deciding which may be used."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias
from zlib import crc32

from asynccache._core.local import LocalCache, ReadVersion
from asynccache._core.pending import Pending
from asynccache._keys.names import DURABLE, EVERYTHING, Tags
from asynccache._redis.batch import Reply
from asynccache._store.protocols import EntryStore
from asynccache._store.versions import identities, is_trusted
from asynccache._support.errors import CacheUnavailable
from asynccache._support.tasks import in_groups
from asynccache._values.codec import ABSENT, Serializer
from asynccache._values.entry import CHECKED_FROM, Packed, deadline_and_checksum, parse, shape_of


class Fresh(NamedTuple):
    value: Any
    raw: bytes
    """The entry as it is stored."""
    fresh_for: float


class Stale(NamedTuple):
    value: Any
    raw: bytes
    expired_at: float
    """On the process's clock."""


class Missing(NamedTuple):
    reason: Literal["absent", "damaged", "invalidated", "untagged", "another type"]
    raw: bytes = b""


class Unavailable(NamedTuple):
    """The entry could not be read: Redis is down, or an invalidation of it is pending."""

    raw: bytes = b""

    def error(self) -> CacheUnavailable:
        return CacheUnavailable(
            "Redis is unavailable, or has yet to confirm an invalidation of this key"
        )


Found: TypeAlias = Fresh | Stale | Missing | Unavailable

UNAVAILABLE = Unavailable()
_KEYS_AT_ONCE = 256
_ABSENT = Missing("absent")
_new = tuple.__new__  # Skips the named tuple's Python-level constructor, on every hit.


class Reader:
    """With no serializer, values are left undecoded. With `adopt`, plain JSON counts even if it
    was written for another type.
    """

    def __init__(
        self,
        entries: EntryStore,
        pending: Pending,
        local: LocalCache | None,
        clock: Callable[[], float],
        trust_replicas: bool,
    ) -> None:
        self._entries = entries
        self.pending = pending
        self.local = local
        self.clock = clock
        self._trust_replicas = trust_replicas

    async def read(
        self,
        entries: Mapping[bytes, Tags],
        serializer: Serializer | None,
        adopt: bool = False,
        names: Sequence[bytes] | None = None,
    ) -> list[Found]:
        """What the store holds for each entry, or those in `names`, read after this call began."""
        read_some = partial(self._read_some, entries, serializer, adopt)
        return await in_groups(read_some, list(entries) if names is None else names, _KEYS_AT_ONCE)

    async def _read_some(
        self,
        entries: Mapping[bytes, Tags],
        serializer: Serializer | None,
        adopt: bool,
        names: Sequence[bytes],
    ) -> list[Found]:
        # The version comes first: another thread queues a name, and then drops its copy.
        version, classify = self.local.version() if self.local else None, self.classify
        if self.pending.names:
            allowed = {it: entries[it] for it in names if not self.pending.blocks(it, entries[it])}
            if len(allowed) < len(names):
                read = dict(zip(allowed, await self.read(allowed, serializer, adopt), strict=True))
                return [read.get(name, UNAVAILABLE) for name in names]
        tags = list(map(entries.__getitem__, names))
        found: list[Any] = [
            classify(reply, name, its, serializer, version, adopt)
            if type(reply) is Reply
            else _unavailable(reply)
            for name, its, reply in zip(
                names, tags, await self._entries.read_many(names, tags), strict=True
            )
        ]
        if Tags not in map(type, found):
            return found
        again = {name: it for name, it in zip(names, found, strict=True) if type(it) is Tags}
        read = dict(zip(again, await self.read(again, serializer, adopt), strict=True))
        return list(map(read.get, names, found))

    def classify(
        self,
        reply: Reply,
        name: bytes,
        tags: Tags,
        serializer: Serializer | None,
        version: ReadVersion | None,
        adopt: bool = False,
    ) -> Found | Tags:
        """Judge one entry of a reply. If it carries tags that were not read, returns its tags.

        An entry counts only if it carries all of `tags`, or invalidating one would not reach it.
        """
        if not (raw := reply.values[name]):
            return _ABSENT
        shape = reply.shape
        if not (reply.tags is tags and shape and raw.startswith(shape[0], CHECKED_FROM)):
            stamp: bytes | None = None
            if is_trusted(reply.values[EVERYTHING] or b"", reply, self._trust_replicas):
                stamp = tags.label
                for tag in tags.names:
                    stamp += reply.values[tag] or b""
            reply.tags, reply.shape = tags, (shape := shape_of(raw, stamp))
        if shape:
            _, partial_checksum, start, encoding, fingerprint = shape
            fresh_until, checksum = deadline_and_checksum(raw)
            if crc32(payload := raw[start:], partial_checksum) != checksum:
                return Missing("damaged", raw)
            fresh_until /= 1000
        elif not (entry := parse(raw)):
            return Missing("damaged", raw)
        elif not (carried := Tags.from_label(entry.label)).covers(tags):
            return Missing("untagged", raw)
        elif not tags.wanted.keys() >= set(carried.names):
            return carried
        elif DURABLE in carried.names and identities(entry.versions) == [
            b"".join(identities(reply.values[tag] or b"")) for tag in carried.names
        ]:
            tags, fresh_until, (encoding, fingerprint, payload) = carried, entry[0], entry.value
        else:
            return Missing("invalidated", raw)

        value = serializer and serializer.read(encoding, fingerprint, payload, adopt)
        if value is ABSENT:
            return Missing("another type", raw)
        if (fresh_for := fresh_until - reply.now) <= 0:
            return _new(Stale, (value, raw, self.clock() + fresh_for))
        if not fresh_for > 0:  # NaN. The checksum does not cover the deadline.
            return Missing("damaged", raw)
        if version and self.local:
            packed = Packed(encoding, fingerprint, payload)
            self.local.put(name, packed, tags, version, version.time + fresh_for)
        return _new(Fresh, (value, raw, fresh_for))


def _unavailable(error: Any) -> Unavailable:
    if not isinstance(error, CacheUnavailable):
        raise error
    return UNAVAILABLE
