"""Entries and their tags on a cluster, where a tag may lie on another shard than its entries.

The implicit tags do not: each partition has its own. So the first token of an entry is always one
that its own shard made, and tells whether that shard has failed over since.
"""

import asyncio
import math
import os
from collections.abc import Sequence
from time import monotonic

from asynccache._keys.names import EVERYTHING, Tags, Values, is_implicit
from asynccache._redis.batch import Call
from asynccache._redis.cluster import ClusterRouter
from asynccache._redis.partitions import PARTITIONS, partition_of
from asynccache._store.redis.entries import AT_ONCE, STAMP, RedisEntries
from asynccache._store.redis.scripts import Channels, millis, script
from asynccache._support.errors import CacheError, CacheUnavailable

_STAMP = script(__name__, "tag_closed", "stamp", preamble=STAMP.preamble, stores=True)
_SWEEP = script(__name__, "tag_sweep")
_ANNOUNCE = script(__name__, "leases", "tag_swept")
_CLOSED_FOR = 5.0
"""At least, and at least this many timeouts, if the process that sweeps dies half way."""


class PartitionedEntries(RedisEntries):
    def __init__(self, router: ClusterRouter, channels: Channels, trust_replicas: bool) -> None:
        super().__init__(router, channels, trust_replicas)
        self._cluster = router
        self.read = self._read

    async def _read(self, name: bytes, tags: Values) -> Values:
        """A token counts only if the server that answered with it is one to trust for it."""
        fetch = self._cluster.fetch
        if apart := [tag for tag in tags if not is_implicit(tag)]:
            beside: Values = {tag: None for tag in tags if tag not in apart}
            reads = fetch(name, beside), *(fetch(tag, {}) for tag in apart)
            (found, server), *others = await asyncio.gather(*reads)
            values = {key: found[key] for key in (name, *beside)}
            for tag, (other, its_server) in zip(apart, others, strict=True):
                values[tag] = other[tag] if self._trusts(its_server, other[tag] or b"") else None
        else:
            values, server = await fetch(name, tags)
        if (token := values.get(EVERYTHING)) and not self._trusts(server, token):
            return values | {EVERYTHING: None}
        return values

    def age(self, name: bytes, token: bytes, fresh_until: float) -> float:
        server = self._cluster.server_of(name)
        return server.now() - fresh_until if self._trusts(server, token) else math.inf

    def stamp_calls(self, name: bytes, tags: Tags, keep: float) -> list[Call]:
        home = partition_of(name)
        return [
            self._stamp(_STAMP, tag, keep, home)
            if is_implicit(tag)
            else self._stamp(STAMP, tag, keep, None)
            for tag in tags.names
        ]

    async def delete(self, names: Sequence[bytes]) -> dict[bytes, CacheError]:
        failed: dict[bytes, CacheError] = {}
        for name in filter(is_implicit, names):
            await self._sweep(name, failed)
        calls = [self._delete(name) for name in names]
        for call in calls:
            if is_implicit(call.keys[0]):
                call.script, call.args = _ANNOUNCE, (self._channels.drop,)
        await self._delete_each(calls, failed)
        return failed

    async def _sweep(self, tag: bytes, failed: dict[bytes, CacheError]) -> None:
        """Delete every copy of a tag, as if at one instant.

        Deleting them one by one would let an old value cross over:

            sweep:   deletes in partition 1 ............................ deletes in partition 2
            caller:       misses in 1, its loader hits in 2, stores in 1

        So all are closed first, and none is opened until the last is closed.
        """
        mark, hold = os.urandom(8), _CLOSED_FOR * max(1.0, self._cluster.timeout)

        async def each_copy(close_for: int) -> None:
            args = (mark, close_for)
            calls = [Call(_SWEEP, (tag,), args, home=home) for home in range(PARTITIONS)]
            await self._delete_each(calls, failed)

        began = monotonic()
        if self._cluster.whole:
            await each_copy(millis(hold))
            if monotonic() - began >= hold:
                failed[tag] = CacheUnavailable("Reaching every shard of the cluster took too long")
        else:  # It has to be repeated anyway.
            failed[tag] = CacheUnavailable("A shard of the cluster is down")
        await each_copy(0)

    async def _delete_each(self, calls: Sequence[Call], failed: dict[bytes, CacheError]) -> None:
        for start in range(0, len(calls), AT_ONCE):
            group = calls[start : start + AT_ONCE]
            for call, reply in zip(group, await self._cluster.run_each(group), strict=True):
                if isinstance(reply, CacheError):
                    failed[call.keys[0]] = reply
