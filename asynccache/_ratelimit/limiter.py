"""A token bucket for each client, shared by all processes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, TypeAlias
from uuid import UUID

from asynccache._keys.names import stored_name
from asynccache._ratelimit.store import BucketStore
from asynccache._support import checks
from asynccache._support.blocking import Face, handed_over
from asynccache._support.errors import CacheUnavailable

OnOutage: TypeAlias = Literal["local", "refuse", "raise"]


@dataclass(frozen=True, slots=True)
class RateLimit:
    """The answer to one hit. It is true if the hit is allowed."""

    allowed: bool
    remaining: int
    """Whole tokens left in the bucket."""
    retry_after: float
    """Seconds until the bucket has enough for this hit, or 0 if it was allowed."""
    degraded: bool = False
    """Redis was unavailable, so the answer is this process's alone."""
    reset_after: float = field(default=0.0, compare=False)
    """Seconds until the bucket is full again."""

    def __bool__(self) -> bool:
        return self.allowed


class RateLimiter:
    """Made by `Cache.rate_limiter`."""

    def __init__(
        self,
        stores: Callable[[], tuple[BucketStore, BucketStore]],
        name: str,
        per_second: float,
        burst: int,
        on_outage: OnOutage,
    ) -> None:
        """`stores` gives the shared buckets, and those of this process."""
        self.name = name
        self.burst = burst
        self.window = burst / per_second
        """Seconds in which an empty bucket fills."""
        self._stores = stores
        self._stem = name.replace("%", "%25").replace(":", "%3A")
        self._rate = per_second
        self._on_outage = on_outage

    @property
    def sync(self) -> "SyncRateLimiter":
        """The same methods, blocking."""
        return SyncRateLimiter(self)

    async def hit(self, who: str | int | UUID, cost: int = 1) -> RateLimit:
        """Take `cost` tokens from the bucket of `who`, or none. A cost of 0 only looks."""
        if isinstance(who, bool) or not isinstance(who, str | int | UUID):
            raise TypeError(f"who must be a str, int or UUID, not {type(who).__name__}")
        if checks.count("cost", cost, least=0) > self.burst:
            raise ValueError(f"A cost of {cost} can never be paid: burst is {self.burst}")
        name = stored_name(b"r", f"{self._stem}:{who}")
        (shared, own), degraded = self._stores(), False
        try:
            allowed, level = await shared.take(name, self._rate, self.burst, cost)
        except CacheUnavailable:
            if self._on_outage == "raise":
                raise
            if self._on_outage == "refuse":
                return RateLimit(False, 0, max(1.0, cost / self._rate), True, self.window)
            allowed, level = await own.take(name, self._rate, self.burst, cost)
            degraded = True
        # To the next microsecond, in which Redis counts.
        wait = 0.0 if allowed else (math.floor((cost - level) / self._rate * 1e6) + 1) / 1e6
        return RateLimit(allowed, int(level), wait, degraded, (self.burst - level) / self._rate)


class SyncRateLimiter(Face[RateLimiter]):
    """A rate limiter's methods, blocking."""

    hit = handed_over(RateLimiter.hit)
