"""What Bloom filters ask of a store."""

from typing import Protocol

from asynccache._bloom.bitmap import Bitmap


class FilterStore(Protocol):
    """Bloom filters. Items are given as their joined hashes."""

    async def contains(self, name: bytes, hashes: bytes) -> list[bool] | None:
        """None if there is no complete filter that can be trusted."""

    async def add(self, name: bytes, hashes: bytes) -> None: ...

    async def begin(self, name: bytes, token: bytes) -> None:
        """Start a rebuild. Additions are remembered for it from a little before now."""

    async def install(self, name: bytes, token: bytes, bitmap: Bitmap) -> bool:
        """Replace the filter, keeping those additions. False if the store lost track of them."""

    async def abandon(self, name: bytes, token: bytes) -> None:
        """End a rebuild that will not be installed."""
