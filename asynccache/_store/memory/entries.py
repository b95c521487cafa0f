"""Entries, their tags and their load leases, in memory."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from asynccache._keys.names import Tags, Values, is_entry, lease_name
from asynccache._store.memory.table import Table
from asynccache._store.protocols import (
    BACKOFF_MEMORY,
    Backoff,
    Busy,
    Changed,
    Granted,
    Life,
    Message,
    Ticket,
    Want,
)
from asynccache._support.errors import CacheError
from asynccache._values.entry import HEAD_SIZE, pack_body, parse, with_deadline


@dataclass(slots=True)
class _Lease:
    token: bytes
    waited: bool = False


def _end_lease(table: Table, name: bytes, news: bytes) -> None:
    lease = table.get(lease_name(name))
    table.delete(lease_name(name))
    if isinstance(lease, _Lease) and lease.waited:
        table.publish(news, name)


def _write(table: Table, name: bytes, body: bytes, life: Life) -> None:
    table.set(name, with_deadline(body, table.now() + life.fresh), life.kept)
    _end_lease(table, name, Message.STORED)


def _stamp(table: Table, tags: Tags, keep: float) -> bytes:
    tokens = [table.get(name) or os.urandom(8) for name in tags.names]
    for name, token in zip(tags.names, tokens, strict=True):
        table.set(name, token, max(keep, table.remaining(name)))
    return b"".join(tokens)


class MemoryEntries:
    """Nothing is announced to local tiers: the only one is this process's, which knows."""

    def __init__(self, table: Table) -> None:
        self._table = table

    async def read(self, name: bytes, others: Values, /) -> Values:
        with self._table as table:
            return {wanted: table.get(wanted) for wanted in (name, *others)}

    def age(self, name: bytes, token: bytes, fresh_until: float) -> float:
        return self._table.now() - fresh_until

    async def stamp(self, name: bytes, tags: Tags, keep: float) -> bytes:
        with self._table as table:
            return _stamp(table, tags, keep)

    async def put(self, name: bytes, body: bytes, life: Life, head: bytes | None = None) -> bool:
        with self._table as table:
            if head not in (None, (table.get(name) or b"")[:HEAD_SIZE]):
                return False
            _write(table, name, body, life)
            return True

    async def increment(self, name: bytes, stamp: bytes, by: int) -> int | None:
        with self._table as table:
            entry = parse(table.get(name) or b"")
            if not entry or entry.label + entry.tokens != stamp:
                return None
            life = Life(entry.fresh_until - table.now(), table.remaining(name))
            if life.fresh <= 0 or not re.fullmatch(rb"-?\d+", entry.value.payload):
                return None
            total = int(entry.value.payload) + by
            value = entry.value._replace(payload=b"%d" % total)
            _write(table, name, pack_body(value, entry.label, entry.tokens), life)
            return total

    async def delete(self, names: Sequence[bytes]) -> dict[bytes, CacheError]:
        if outage := self._table.outage:
            return dict.fromkeys(names, outage)
        with self._table as table:
            for name in names:
                table.delete(name)
                if is_entry(name):
                    _end_lease(table, name, Message.RELEASED)
        return {}


class MemoryLeases:
    """A lease's row holds a `_Lease`, or the count of failures during a back-off."""

    def __init__(self, table: Table) -> None:
        self._table = table

    async def claim(
        self, name: bytes, token: bytes, lease: float, want: Want, rejected: bytes, tags: Tags
    ) -> Granted | Busy | Changed:
        row = lease_name(name)
        with self._table as table:
            entry = table.get(name)
            if want is not Want.FORCE and entry and entry[:HEAD_SIZE] != rejected:
                return Changed()
            held = table.get(row)
            if isinstance(held, _Lease):
                if want is not Want.FORCE:
                    held.waited |= want is Want.MISS
                    return Busy(held.token, table.remaining(row))
                failures, waited = 0, held.waited
            else:
                if want is Want.REFRESH and (pause := table.remaining(row) - BACKOFF_MEMORY) > 0:
                    return Busy(b"", pause)
                failures, waited = held or 0, False
            table.set(row, _Lease(token, waited), lease)
            return Granted(_stamp(table, tags, lease), failures)

    async def renew(self, ticket: Ticket, lease: float) -> bool:
        with self._table as table:
            if held := self._held(ticket):
                table.set(lease_name(ticket.name), held, lease)
            return bool(held) and self._unchanged(ticket, lease)

    async def fill(self, ticket: Ticket, body: bytes, life: Life, keep: float, drop: bool) -> bool:
        with self._table as table:
            if not self._held(ticket):
                return False
            _write(table, ticket.name, body, life)
            return self._unchanged(ticket, keep)

    async def release(
        self, ticket: Ticket, news: bytes, forget: bool = False, backoff: Backoff | None = None
    ) -> bool:
        with self._table as table:
            if not self._held(ticket):
                return False
            _end_lease(table, ticket.name, news)
            if forget:
                table.delete(ticket.name)
            if backoff:
                table.set(lease_name(ticket.name), backoff.failures, backoff.pause + BACKOFF_MEMORY)
            return self._unchanged(ticket, 1.0)

    async def holder(self, name: bytes) -> Busy | None:
        with self._table as table:
            held = table.get(row := lease_name(name))
            return Busy(held.token, table.remaining(row)) if isinstance(held, _Lease) else None

    def _held(self, ticket: Ticket) -> _Lease | None:
        held = self._table.get(lease_name(ticket.name))
        return held if isinstance(held, _Lease) and held.token == ticket.token else None

    def _unchanged(self, ticket: Ticket, keep: float) -> bool:
        return not ticket.tags or _stamp(self._table, ticket.tags, keep) == ticket.tokens
