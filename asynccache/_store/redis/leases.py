"""Load leases on Redis."""

import asyncio

from asynccache._keys.names import Tags, lease_name
from asynccache._redis.batch import Call
from asynccache._redis.router import Router
from asynccache._store.protocols import (
    BACKOFF_MEMORY,
    Backoff,
    Busy,
    Changed,
    Granted,
    Life,
    Ticket,
    Want,
)
from asynccache._store.redis.entries import RedisEntries
from asynccache._store.redis.scripts import Channels, millis, script
from asynccache._values.entry import HEAD_SIZE

_CLAIM = script(__name__, "leases", "claim", stores=True)
_RENEW = script(__name__, "leases", "renew")
_FILL = script(__name__, "leases", "fill", stores=True)
_RELEASE = script(__name__, "leases", "release")
_LOADER = script(__name__, "leases", "loader")

_CLAIMS_AT_ONCE = 1024
"""Or in a burst of misses, results and renewals would queue behind claims until leases ran out."""


class RedisLeases:
    def __init__(self, router: Router, channels: Channels, entries: RedisEntries) -> None:
        self._router = router
        self._channels = channels
        self._entries = entries
        self._claims = asyncio.Semaphore(_CLAIMS_AT_ONCE)

    async def claim(
        self, name: bytes, token: bytes, lease: float, want: Want, rejected: bytes, tags: Tags
    ) -> Granted | Busy | Changed:
        args = (token, millis(lease), bytes(want), HEAD_SIZE, millis(BACKOFF_MEMORY), rejected)
        calls = self._entries.stamp_calls(name, tags, lease)
        calls.append(Call(_CLAIM, (name, lease_name(name)), args))
        async with self._claims:
            *tokens, reply = await self._router.run(calls)
        if reply[0] == 0:
            return Granted(b"".join(tokens), reply[1])
        # Redis counts whole milliseconds, and a key is there until its last one has passed.
        return Busy(reply[1], (reply[2] + 1) / 1000) if reply[0] == 1 else Changed()

    async def renew(self, ticket: Ticket, lease: float) -> bool:
        call = Call(_RENEW, (lease_name(ticket.name),), (ticket.token, millis(lease)))
        return await self._confirm(ticket, call, lease)

    async def fill(self, ticket: Ticket, body: bytes, life: Life, keep: float, drop: bool) -> bool:
        # If a tag has changed, the entry is still stored, with tokens that no reader accepts.
        channels = (self._channels.wake, self._channels.drop if drop else b"")
        args = (ticket.token, millis(life.fresh), millis(life.kept), *channels, body)
        call = Call(_FILL, (ticket.name, lease_name(ticket.name)), args)
        return await self._confirm(ticket, call, keep)

    async def release(
        self, ticket: Ticket, news: bytes, forget: bool = False, backoff: Backoff | None = None
    ) -> bool:
        channels = (self._channels.wake, self._channels.drop if forget else b"")
        failures, pause = backoff or (0, 0.0)
        args = (ticket.token, news, *channels, failures, millis(pause + BACKOFF_MEMORY))
        call = Call(_RELEASE, (ticket.name, lease_name(ticket.name)), args)
        return await self._confirm(ticket, call, 1.0)

    async def holder(self, name: bytes) -> Busy | None:
        (reply,) = await self._router.run([Call(_LOADER, (lease_name(name),), ())])
        return Busy(reply[0], reply[1] / 1000) if reply else None

    async def _confirm(self, ticket: Ticket, call: Call, keep: float) -> bool:
        calls = self._entries.stamp_calls(ticket.name, ticket.tags, keep) if ticket.tags else []
        *tokens, held = await self._router.run([*calls, call])
        return bool(held) and b"".join(tokens) == ticket.tokens
