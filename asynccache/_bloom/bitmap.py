"""A Bloom filter that grows, format 1. `lua/filters.lua` does the same on Redis.

When a layer is full, one is added with twice the capacity and one more probe, so half the error
rate. The rates sum to less than twice that of the first (Almeida et al., 2007).
"""

import math
from enum import Enum
from hashlib import blake2b
from uuid import UUID

HASH_SIZE = 15
"""Three numbers of five bytes, from which all of an item's positions follow."""
MAX_BYTES = 500 * 2**20
"""A Redis string holds little more. A filter that has reached this grows denser instead."""

_SMALLEST = 1000
_MASK = 2**40 - 1


def hash_of(item: object) -> bytes:
    """An item counts as its text, so that an id from a URL finds the same id from a table."""
    if isinstance(item, Enum):
        item = item.value
    if isinstance(item, str):
        data = item.encode("utf-8", "surrogatepass")
    elif isinstance(item, int | UUID) and not isinstance(item, bool):
        data = str(item).encode()
    elif isinstance(item, bytes):
        data = item
    else:
        hint = "Unpack it with *" if isinstance(item, list | set | range) else "Format it as text"
        raise TypeError(
            f"A filter's items are str, int, bytes or UUID, not {type(item).__name__}. {hint}."
        )
    return blake2b(data, digest_size=HASH_SIZE).digest()


def split(hashes: bytes, items: int = 1) -> list[bytes]:
    size = items * HASH_SIZE
    return [hashes[start : start + size] for start in range(0, len(hashes), size)]


def layer_size(capacity: int, probes: int) -> int:
    """In bytes, so that half the bits are set at capacity. 185/1024 is just over 1/(8 ln 2)."""
    return capacity * probes * 185 // 1024 + 1


def first_layer(capacity: int, error_rate: float) -> tuple[int, int]:
    """Its capacity and probes."""
    return max(capacity, _SMALLEST), math.ceil(math.log2(2 / error_rate))


class Bitmap:
    def __init__(self, capacity: int, probes: int) -> None:
        self.capacity = capacity
        self.probes = probes
        self.layers = [bytearray(layer_size(capacity, probes))]
        self.count = 0
        """The items in the last layer."""

    def __contains__(self, digest: bytes) -> bool:
        return any(self._probe(digest, depth) for depth in range(len(self.layers)))

    def add(self, digest: bytes) -> None:
        last = len(self.layers) - 1
        full = self.count >= self.capacity << last
        if (last or full) and digest in self:
            return
        if full:
            size = layer_size(self.capacity << last + 1, self.probes + last + 1)
            if size + sum(map(len, self.layers)) <= MAX_BYTES:
                self.layers.append(bytearray(size))
                self.count, last = 0, last + 1
        self.count += not self._probe(digest, last, set_bits=True)

    def _probe(self, digest: bytes, depth: int, *, set_bits: bool = False) -> bool:
        """Whether all of an item's bits in a layer were set."""
        bits, found = self.layers[depth], True
        size, number = len(bits) * 8, int.from_bytes(digest)
        at, step, turn = number >> 80, number >> 40 & _MASK, number & _MASK
        for _ in range(self.probes + depth):
            at %= size
            if not bits[at >> 3] & (bit := 128 >> (at & 7)):
                if not set_bits:
                    return False
                bits[at >> 3] |= bit
                found = False
            at += step
            step += turn
        return found
