"""The reads and script calls that go to Redis in one write."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from hashlib import sha1
from typing import Any, TypeAlias

from asynccache._keys.names import Values
from asynccache._redis.server import Server

Words: TypeAlias = tuple[bytes | int, ...]

MAX_READS = 128
MAX_CALLS = 64
MAX_BYTES = 1 << 20
"""A batch is full at any of these. Redis then works on it while the loop fills the next, and no
batch keeps either busy for long."""


class Script:
    """A Lua script. `stores` says that a Redis at `maxmemory` would refuse it.

    `preamble` gives arguments that go before the caller's. It is asked at the moment of sending,
    when the server is known.
    """

    def __init__(
        self, source: bytes, preamble: Callable[[Server], Words] | None, stores: bool
    ) -> None:
        self.source = source
        self.sha = sha1(source, usedforsecurity=False).hexdigest().encode()
        self.preamble = preamble
        self.stores = stores


@dataclass(slots=True, eq=False)
class Call:
    """One run of a script, or with no script, the command in `args`."""

    script: Script | None
    keys: tuple[bytes, ...]
    args: Words
    home: bytes | int | None = None
    """On a cluster, its keys lie beside this name or in this partition. By default, its first."""
    prefix: bytes = b""


@dataclass(slots=True)
class Read:
    """One `MGET`, and those who wait for it."""

    keys: Values = field(default_factory=dict)
    readers: list[asyncio.Future[Values]] = field(default_factory=list)
    last: Values | None = None


class Batch:
    """Open to more work until it is sent, and never after."""

    __slots__ = (
        "calls", "earlier", "expected", "reads", "repeated", "replies", "requests", "room",
        "sampling", "sent_at", "size",
    )  # fmt: skip

    def __init__(self) -> None:
        self.reads: dict[bytes, Read] = {}
        """By the prefix of their keys."""
        self.calls: dict[Call, Any] = {}
        """Each with its reply, once that is here."""
        self.earlier: dict[Call, Any] = {}
        """In a batch that repeats some calls, the replies to the rest."""
        self.requests: list[tuple[asyncio.Future[list[Any]], Sequence[Call]]] = []
        self.room = MAX_READS
        self.size = self.expected = 0
        self.sent_at = 0.0
        self.sampling = self.repeated = False
        self.replies: list[Any] = []

    def add(self, calls: Sequence[Call]) -> None:
        """A call that is added twice is run once."""
        for call in calls:
            self.calls[call] = None
        if calls and (args := calls[-1].args) and type(last := args[-1]) is bytes:
            self.size += len(last)  # What may be large is the last argument of the last call.

    def fail(self, error: Exception) -> None:
        for read in self.reads.values():
            for reader in read.readers:
                fail(reader, error)
        for future, _ in self.requests:
            fail(future, error)


def fail(future: asyncio.Future[Any], error: Exception) -> None:
    """Raise a copy in each waiter, since one shared error would collect all their tracebacks."""
    if not future.done():
        copy = type(error)(*error.args)
        copy.__cause__ = error.__cause__
        future.set_exception(copy)
        future.exception()  # A waiter that is cancelled now is no reason for asyncio to log it.
