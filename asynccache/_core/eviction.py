"""A map bounded in entries and bytes, which a scan does not wipe.

The policy is S3-FIFO (Yang et al., SOSP 2023), with one bit for use. A newcomer enters a small
queue, and reaches the main one only if it is used there or returns soon after its eviction.
"""

from collections import OrderedDict
from typing import Generic, Protocol, TypeVar


class Item(Protocol):
    size: int
    used: bool


T = TypeVar("T", bound=Item)


class BoundedMap(Generic[T]):
    """To read, look in `items` and set the item's `used`: that needs no lock. Changes need one."""

    def __init__(self, max_entries: int, max_bytes: int) -> None:
        self._max_entries = max_entries
        self._max_bytes = max_bytes
        self.items: dict[bytes, T] = {}
        self.size = 0
        self._small: OrderedDict[bytes, None] = OrderedDict()
        self._small_size = 0
        self._main: OrderedDict[bytes, None] = OrderedDict()
        self._ghosts: OrderedDict[int, None] = OrderedDict()

    def put(self, name: bytes, item: T) -> None:
        returning = name in self.items or hash(name) in self._ghosts
        self.remove(name)
        if item.size > self._max_bytes:
            return
        while len(self.items) >= self._max_entries or self.size + item.size > self._max_bytes:
            self._evict()
        self.items[name] = item
        self.size += item.size
        if returning:
            self._main[name] = None
        else:
            self._small[name] = None
            self._small_size += item.size

    def grow(self, name: bytes, item: T, by: int) -> bool:
        """Count more bytes for an item. False if it is gone, or would no longer fit."""
        if self.items.get(name) is not item or item.size + by > self._max_bytes:
            return False
        self.remove(name)
        item.size += by
        self.put(name, item)
        return True

    def remove(self, name: bytes) -> None:
        if item := self.items.pop(name, None):
            self.size -= item.size
            self._small_size -= item.size if name in self._small else 0
            (self._small if name in self._small else self._main).pop(name)

    def clear(self) -> None:
        self.items.clear()
        self._small.clear()
        self._main.clear()
        self.size = self._small_size = 0

    def _evict(self) -> None:
        """Evict one item, or give one another chance."""
        from_small = (
            not self._main
            or len(self._small) * 10 >= self._max_entries
            or self._small_size * 10 >= self._max_bytes
        )
        name = next(iter(self._small if from_small else self._main))
        item = self.items[name]
        if not item.used:
            self.remove(name)
            if from_small:
                self._ghosts[hash(name)] = None
                while len(self._ghosts) > len(self.items) + 1:
                    self._ghosts.popitem(last=False)
            return
        item.used = False
        if from_small:
            del self._small[name]
            self._small_size -= item.size
        self._main[name] = None
        self._main.move_to_end(name)
