"""What rate limiters ask of a store."""

from typing import NamedTuple, Protocol


class Verdict(NamedTuple):
    allowed: bool
    level: float
    """The tokens that are left."""


class BucketStore(Protocol):
    async def take(self, name: bytes, rate: float, burst: float, cost: int) -> Verdict:
        """Take `cost` tokens from a bucket that gains `rate` a second, if it has that many."""
