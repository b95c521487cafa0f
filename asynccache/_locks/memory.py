"""Locks in memory."""

import math
import time
from collections import OrderedDict
from typing import NamedTuple

from asynccache._keys.names import sibling, text_of
from asynccache._locks.store import OFFER_WINDOW, Attempt, HeldLock
from asynccache._store.memory.rows import Rank
from asynccache._store.memory.table import Table
from asynccache._store.protocols import Message
from asynccache._support.tokens import OWNER_SIZE, place_of

_FENCE = b"fence"
_QUEUE_MARGIN = 60.0


class _State(NamedTuple):
    token: bytes
    held: bool
    """False while the lock is only offered."""


class MemoryLocks:
    """A queue maps each token to whether it has had its offer."""

    def __init__(self, table: Table) -> None:
        self._table = table

    async def acquire(self, name: bytes, token: bytes, lease: float, queue: bool) -> Attempt:
        with self._table as table:
            waiters = self._waiters(name)
            was_queued = token in waiters
            state = table.get(name) or self._offer(name, token)
            if state is None or state.token == token:
                fence = max((table.get(_FENCE) or 0) + 1, time.time_ns() // 1000)
                table.set(_FENCE, fence, math.inf, Rank.PINNED)
                table.set(name, _State(token, held=True), lease, Rank.PINNED)
                waiters.pop(token, None)
                return Attempt(fence, lease, was_queued)
            if queue:
                waiters.setdefault(token, False)
                life = table.remaining(name) + _QUEUE_MARGIN
                table.set(sibling(b"q", name), waiters, life, Rank.PINNED)
            return Attempt(0, table.remaining(name), was_queued)

    async def renew(self, name: bytes, token: bytes, lease: float) -> bool:
        with self._table as table:
            if held := table.get(name) == _State(token, held=True):
                table.set(name, _State(token, held=True), lease, Rank.PINNED)
            return bool(held)

    async def release(self, name: bytes, token: bytes) -> bool:
        with self._table as table:
            state = table.get(name)
            self._waiters(name).pop(token, None)
            if state and state.token != token:
                return False
            table.delete(name)
            self._offer(name, token)
            return bool(state and state.held)

    async def holder(self, name: bytes) -> bytes | None:
        with self._table as table:
            state = table.get(name)
            return state.token if state and state.held else None

    async def held(self) -> list[HeldLock]:
        with self._table as table:
            return [
                HeldLock(
                    text_of(name),
                    place_of(state.token),
                    table.remaining(name),
                    len(self._waiters(name)),
                )
                for name in sorted(table.names())
                if name.startswith(b"k:") and (state := table.get(name)) and state.held
            ]

    def identity(self) -> bytes:
        return b""

    def _waiters(self, name: bytes) -> OrderedDict[bytes, bool]:
        return self._table.get(sibling(b"q", name)) or OrderedDict()

    def _offer(self, name: bytes, caller: bytes) -> _State | None:
        """Offer the free lock to the next waiter, unless there is none or it is the caller."""
        waiters = self._waiters(name)
        first = next(iter(waiters), caller)
        if first != caller and waiters[first]:
            for token in [t for t in waiters if t[:OWNER_SIZE] == first[:OWNER_SIZE]]:
                if token != caller:
                    del waiters[token]
            first = next(iter(waiters), caller)
        if first == caller:
            return None
        waiters[first] = True
        self._table.set(name, state := _State(first, held=False), OFFER_WINDOW, Rank.PINNED)
        self._table.publish(Message.OFFERED, name + first)
        return state
