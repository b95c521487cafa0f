"""Entries and their tags, on one Redis primary."""

import math
import os
from collections.abc import Sequence
from functools import lru_cache, partial
from time import monotonic

from asynccache._keys.names import Tags, is_entry, lease_name
from asynccache._redis.batch import Call, Script
from asynccache._redis.router import Router
from asynccache._redis.server import Server
from asynccache._store.protocols import Life
from asynccache._store.redis.scripts import Channels, deadline, millis, script
from asynccache._support.errors import CacheError, CacheUnavailable
from asynccache._values.entry import HEAD_SIZE

STAMP = script(
    __name__,
    "stamp",
    preamble=lambda server: (server.epoch, int(server.promoted), os.urandom(8)),
    stores=True,
)
_PUT = script(__name__, "leases", "put", preamble=deadline, stores=True)
_INCREMENT = script(__name__, "leases", "increment", preamble=deadline, stores=True)
_DELETE = script(__name__, "leases", "delete")

AT_ONCE = 256
"""How many deletes go in one round trip."""

_LATE = "A write reached Redis after its deadline"
_STAMPS_KEPT = 4096


def _stamp_call(
    trust_replicas: bool, stamp: Script, tag: bytes, keep: float, home: int | None
) -> Call:
    return Call(stamp, (tag,), (int(trust_replicas), millis(keep)), home=home)


class RedisEntries:
    def __init__(self, router: Router, channels: Channels, trust_replicas: bool) -> None:
        self._router = router
        self._channels = channels
        self._trust_replicas = trust_replicas
        self._server = router.server_of(b"")
        self.read = router.read
        self._stamp = lru_cache(_STAMPS_KEPT)(partial(_stamp_call, trust_replicas))

    def age(self, name: bytes, token: bytes, fresh_until: float) -> float:
        # All of an entry's tokens were made by one server, so the first speaks for the rest.
        server = self._server
        if token[1:5] == server.epoch or self._trusts(server, token):  # A hit is spared the call.
            return monotonic() + server.offset - fresh_until
        return math.inf

    def _trusts(self, server: Server, token: bytes) -> bool:
        return token[1:5] == server.epoch or (self._trust_replicas and server.promoted)

    async def stamp(self, name: bytes, tags: Tags, keep: float) -> bytes:
        return b"".join(await self._router.run(self.stamp_calls(name, tags, keep)))

    def stamp_calls(self, name: bytes, tags: Tags, keep: float) -> list[Call]:
        """A call for each tag, so that the entries of one batch share those they have in common."""
        return [self._stamp(STAMP, tag, keep, None) for tag in tags.names]

    async def put(self, name: bytes, body: bytes, life: Life, head: bytes | None = None) -> bool:
        guard = (0, b"") if head is None else (HEAD_SIZE, head)
        args = (millis(life.fresh), millis(life.kept), *self._channels, *guard, body)
        (outcome,) = await self._router.run([Call(_PUT, (name, lease_name(name)), args)])
        if outcome < 0:
            raise CacheUnavailable(_LATE)
        return bool(outcome)

    async def increment(self, name: bytes, stamp: bytes, by: int) -> int | None:
        call = Call(_INCREMENT, (name, lease_name(name)), (*self._channels, by, stamp))
        ((outcome, total),) = await self._router.run([call])
        if outcome < 0:
            raise CacheUnavailable(_LATE)
        return int(total) if outcome else None

    async def delete(self, names: Sequence[bytes]) -> dict[bytes, CacheError]:
        for start in range(0, len(names), AT_ONCE):
            try:
                await self._router.run([self._delete(n) for n in names[start : start + AT_ONCE]])
            except CacheError as error:
                return dict.fromkeys(names[start:], error)
        return {}

    def _delete(self, name: bytes) -> Call:
        keys = (name, lease_name(name)) if is_entry(name) else (name,)
        return Call(_DELETE, keys, self._channels)
