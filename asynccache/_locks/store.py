"""What locks ask of a store."""

from typing import NamedTuple, Protocol

OFFER_WINDOW = 1.0
"""How long a free lock is kept for the waiter whose turn it is."""


class Attempt(NamedTuple):
    """The answer to one request for a lock."""

    fence: int
    """The fencing token, or 0 if the lock was not granted."""
    remaining: float
    """Until the present hold or offer runs out."""
    was_queued: bool


class HeldLock(NamedTuple):
    name: str
    holder: str
    """Its host and process id."""
    remaining: float
    """Seconds until its lease runs out, unless it is renewed."""
    waiters: int


class LockStore(Protocol):
    async def acquire(self, name: bytes, token: bytes, lease: float, queue: bool) -> Attempt:
        """Take the lock if it is this token's turn. Otherwise `queue` keeps it a place."""

    async def renew(self, name: bytes, token: bytes, lease: float) -> bool:
        """True once the store and its replicas have confirmed."""

    async def release(self, name: bytes, token: bytes) -> bool:
        """Give up the lock or a place in its queue. True if the token held the lock."""

    async def holder(self, name: bytes) -> bytes | None: ...

    async def held(self) -> list[HeldLock]: ...

    def identity(self) -> bytes:
        """Tells the server that last answered from every other."""
