"""What the layers above ask of a store.

Names are relative to the namespace, and durations are seconds. Any operation may raise
`CacheUnavailable` or `Misconfigured`.
"""

from collections.abc import Awaitable, Callable, Sequence
from enum import Enum
from typing import NamedTuple, Protocol

from asynccache._keys.names import Tags, Values
from asynccache._support.errors import CacheError
from asynccache._support.events import Check


class Message:
    """The first byte of a message. The rest is the name that it is about."""

    STORED = b"s"
    RELEASED = b"r"
    UNSTORABLE = b"u"
    DROPPED = b"d"
    """For local tiers: the entry or tag was deleted or overwritten."""
    OFFERED = b"o"
    """A lock is kept for one waiter, whose token follows the name."""


class Listener(Protocol):
    def on_message(self, news: bytes, name: bytes) -> None: ...

    def on_subscription(self, up: bool) -> None:
        """News before this moment may have been lost."""


class Life(NamedTuple):
    fresh: float
    kept: float
    """How long the store keeps the entry; `math.inf` for ever."""


class EntryStore(Protocol):
    @property
    def read(self) -> Callable[[bytes, Values], Awaitable[Values]]:
        """Reads an entry and the keys of a dict, which are its tags, after this call."""

    def age(self, name: bytes, token: bytes, fresh_until: float) -> float:
        """How long ago an entry expired, on the store's clock. Negative while it is fresh.

        Infinite if `token`, its first, was made before the store last may have lost deletions.
        """

    async def stamp(self, name: bytes, tags: Tags, keep: float) -> bytes:
        """The tokens of an entry's tags, joined. Creates missing tags, and has all last `keep`."""

    async def put(self, name: bytes, body: bytes, life: Life, head: bytes | None = None) -> bool:
        """Write an entry and revoke its lease. With `head`, only if what is there starts so."""

    async def increment(self, name: bytes, stamp: bytes, by: int) -> int | None:
        """Add to a fresh integer entry, and revoke its lease. None if none has this stamp."""

    async def delete(self, names: Sequence[bytes]) -> dict[bytes, CacheError]:
        """Delete tags, and entries with their leases. Returns the names that failed, and why."""


class Want(bytes, Enum):
    """Why a lease is claimed."""

    MISS = b"m"
    REFRESH = b"r"
    """Also gives way to the back-off after a failed refresh."""
    FORCE = b"f"
    """Takes the lease from its holder, whatever is stored."""


class Granted(NamedTuple):
    tokens: bytes
    """The tags' tokens, as `stamp` gives them."""
    failures: int
    """Refreshes that have failed in a row."""


class Busy(NamedTuple):
    holder: bytes
    remaining: float


class Changed(NamedTuple):
    """An entry other than the rejected one is there now."""


class Backoff(NamedTuple):
    failures: int
    pause: float


BACKOFF_MEMORY = 60.0
"""How long after a back-off its count of failures is remembered."""


class Ticket(NamedTuple):
    """A lease, and what its holder saw when it was granted."""

    name: bytes
    token: bytes
    tags: Tags | None
    """None leaves the tags unchecked."""
    tokens: bytes


class LeaseStore(Protocol):
    """The right to load an entry. `token` tells one holder from another."""

    async def claim(
        self, name: bytes, token: bytes, lease: float, want: Want, rejected: bytes, tags: Tags
    ) -> Granted | Busy | Changed:
        """`rejected` is the head of the entry that the claimant could not use."""

    async def renew(self, ticket: Ticket, lease: float) -> bool:
        """Each of these three is true only if the lease is held and the tags are unchanged."""

    async def fill(self, ticket: Ticket, body: bytes, life: Life, keep: float, drop: bool) -> bool:
        """Store and release. The tags are to last `keep`. With `drop`, tell local tiers too."""

    async def release(
        self, ticket: Ticket, news: bytes, forget: bool = False, backoff: Backoff | None = None
    ) -> bool:
        """Release without storing. With `forget`, delete the old entry too."""

    async def holder(self, name: bytes) -> Busy | None:
        """Who is loading the entry."""


class Store(Protocol):
    """One event loop's access to a backend."""

    listeners: list[Listener]

    @property
    def entries(self) -> EntryStore: ...

    @property
    def leases(self) -> LeaseStore: ...

    def listen(self) -> None:
        """Start passing news to the listeners, unless that has been started. It does not wait."""

    async def probe(self) -> None:
        """Try a write on each shard that has failed, and tell its breaker."""

    async def examine(self) -> list[Check]:
        """How well the servers suit the cache."""

    async def aclose(self) -> None: ...


class Backend(Protocol):
    """One process's view of where things are stored."""

    def open(self, *, drops: bool = False) -> Store:
        """A store for the running loop. With `drops`, its news includes that for local tiers."""
