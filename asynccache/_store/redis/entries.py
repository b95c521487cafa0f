"""Entries and their tags, on one Redis primary."""

from collections.abc import Sequence
from itertools import repeat
from zlib import crc32

from asynccache._keys.names import DURABLE, Tags, Values, is_entry, lease_names
from asynccache._redis.batch import Call, Reply
from asynccache._redis.router import Router
from asynccache._store.protocols import Delete, Put
from asynccache._store.redis.jobs import Columns, Job, Jobs
from asynccache._store.redis.scripts import Channels, deadline, script, ttl_columns
from asynccache._support.errors import CacheError, CacheUnavailable

_PUT = script(__name__, "leases", "put", preamble=deadline, stores=True)
_INCREMENT = script(__name__, "leases", "increment", preamble=deadline, stores=True)
_DELETE = script(__name__, "leases", "tags", "delete")

_LATE = "A write reached Redis after its deadline"


class RedisEntries:
    def __init__(self, router: Router, channels: Channels, trust_replicas: bool) -> None:
        self.jobs = Jobs(router, trust_replicas)
        self.read = router.read
        self._router = router
        self._channels = channels
        self._trust_replicas = trust_replicas

    async def read_many(
        self, names: Sequence[bytes], tags: Sequence[Tags]
    ) -> Sequence[Reply | CacheError]:
        wanted: Values = dict.fromkeys(names)
        for each in set(tags):
            wanted |= each.wanted
        try:
            return [await self.read(names[0], wanted)] * len(names)
        except CacheError as error:
            return [error] * len(names)

    async def stamp(
        self, names: Sequence[bytes], tags: Tags, keep: float
    ) -> list[bytes | CacheError]:
        return (await self.jobs.stamp(names, [tags] * len(names), repeat(keep)))[0]

    async def put(self, rows: Sequence[Put]) -> list[bool | CacheError]:
        names, bodies, ttls, heads = zip(*rows, strict=True)
        guards = [b"" if head is None else b"=" + head for head in heads]
        args: Columns = [*ttl_columns(ttls), guards, bodies]
        job = Job(_PUT, [names, lease_names(names)], self._channels, args, [*map(len, bodies)])
        (outcomes,) = await self.jobs.run(job)
        known: dict[object, bool | CacheError] = {1: True, 0: False, -1: CacheUnavailable(_LATE)}
        return [known.get(outcome, outcome) for outcome in outcomes]

    async def increment(self, name: bytes, by: int, found: bytes, wanted: bytes) -> int | None:
        args = (*self._channels, by, found, wanted, crc32(wanted))
        call = Call(_INCREMENT, (name, *lease_names([name])), args)
        ((outcome, total),) = await self._router.run([call])
        if outcome < 0:
            raise CacheUnavailable(_LATE)
        return int(total) if outcome else None

    async def delete(self, rows: Sequence[Delete]) -> list[bytes | CacheError]:
        keys = [
            [name for name, _ in rows],
            [lease_names([name])[0] if is_entry(name) else name for name, _ in rows],
        ]
        durables = [b"" if which is None else b"=" + which for _, which in rows]
        job = Job(_DELETE, keys, (*self._channels, DURABLE), [durables])
        return (await self.jobs.run(job))[0]
