"""The right to load one entry, from claiming it to storing the result."""

import math
import random
from collections.abc import Callable

from asynccache._core.courier import Courier
from asynccache._keys.names import Tags
from asynccache._store.protocols import (
    Backoff,
    Busy,
    Changed,
    Granted,
    Life,
    Message,
    Store,
    Ticket,
    Want,
)
from asynccache._support.errors import CacheError, CacheUnavailable
from asynccache._support.tasks import Tasks
from asynccache._support.watchdog import Watchdog
from asynccache._values.entry import Packed, pack_body

_FIRST_BACKOFF = 1.0
_LONGEST_BACKOFF = 30.0


def tag_life(kept: float, margin: float) -> float:
    """How long the tags of an entry must last. Rounded up, so that a batch renews each once."""
    if kept == math.inf:
        return kept
    step = 2.0 ** (math.frexp(kept + margin)[1] - 3)
    return math.ceil((kept + margin) / step) * step


class Lease:
    """An invalidation by key deletes the lease; one by tag changes the tokens that it saw.

    So `fill` and `release` are true only if nothing has invalidated the entry since the claim.
    """

    def __init__(self, store: Store, tasks: Tasks, ticket: Ticket, length: float) -> None:
        self._leases = store.leases
        self._tasks = tasks
        self._ticket = ticket
        self._length = length
        self._failures = 0
        self._watchdog: Watchdog | None = None
        self.maybe_held = False
        """Also true while a claim is unanswered, since it may have been granted."""

    @property
    def held(self) -> bool:
        return self._watchdog is not None

    async def claim(
        self, want: Want, rejected: bytes, tags: Tags, on_lost: Callable[[], None]
    ) -> Granted | Busy | Changed:
        name, token, *_ = self._ticket
        self.maybe_held = True
        claim = await self._leases.claim(name, token, self._length, want, rejected, tags)
        if isinstance(claim, Granted):
            self._ticket, self._failures = Ticket(name, token, tags, claim.tokens), claim.failures
            # From now, however long the claim queued: `fill` checks the token, not the time.
            since = self._tasks.loop.time()
            self._watchdog = Watchdog(self._tasks, self._length, since, self._renew, on_lost)
        else:
            self.maybe_held = False
        return claim

    async def fill(self, value: Packed, life: Life, *, drop_copies: bool) -> bool:
        self.stop_renewing()
        ticket = self._ticket
        assert ticket.tags, "only a granted lease is filled"
        body = pack_body(value, ticket.tags.label, ticket.tokens)
        keep = tag_life(life.kept, self._length)
        stored = await self._leases.fill(ticket, body, life, keep, drop_copies)
        self.maybe_held = False
        return stored

    async def release(self, news: bytes, *, forget: bool = False, back_off: bool = False) -> bool:
        self.stop_renewing()
        backoff = self._backoff() if back_off else None
        held = await self._leases.release(self._ticket, news, forget, backoff)
        self.maybe_held = False
        return held

    async def abandon(self, courier: Courier) -> None:
        """Free the lease if it may still be ours. At worst it runs out."""
        self.stop_renewing()
        if self.maybe_held:
            self.maybe_held = False
            ticket = self._ticket._replace(tags=None)
            try:
                await self._leases.release(ticket, Message.RELEASED)
            except CacheUnavailable:
                courier.retry(lambda s: s.leases.release(ticket, Message.RELEASED), self._length)
            except CacheError:
                pass  # The cache is misconfigured, which the callers have been told.

    def stop_renewing(self) -> None:
        if self._watchdog:
            self._watchdog.stop()
            self._watchdog = None

    async def _renew(self) -> bool:
        return await self._leases.renew(self._ticket, self._length)

    def _backoff(self) -> Backoff:
        pause = min(_FIRST_BACKOFF * 2 ** min(self._failures, 10), _LONGEST_BACKOFF)
        return Backoff(self._failures + 1, pause * random.SystemRandom().uniform(0.75, 1))
