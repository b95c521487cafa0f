"""A look at a result before it is encoded, for what would make the encoders run away or leak."""

from collections import deque
from collections.abc import Iterator
from math import isfinite
from typing import Any

from asynccache._support.errors import Unserializable
from asynccache._support.records import attributes, is_record

MAX_DEPTH = 128
MAX_SIZE = 512 * 2**20
"""The most that Redis takes in one value."""

_SMALL = 10_000
_CONTAINERS = (list, tuple, set, frozenset, deque)


def is_small_and_plain(value: Any) -> bool:
    """The common case of `is_plain`, at a fraction of its cost. It leaves out keys of dicts."""
    items, containers, size = [value], 0, 0
    for item in items:
        kind = type(item)
        if kind is str:
            size += len(item)
        elif kind is dict or kind is list:
            if (containers := containers + 1) >= MAX_DEPTH or len(item) > _SMALL:
                return False
            items += item.values() if kind is dict else item
        elif not (
            kind is int or kind is bool or item is None or (kind is float and isfinite(item))
        ):
            return False
    return size < MAX_SIZE // 2


def is_plain(value: Any) -> bool:
    """Whether the value is made of JSON's own types. Raises `Unserializable` if it is unfit."""
    check = _Check()
    check.size([value], 0)
    return check.plain


def refusal(problem: str, fix: str) -> Unserializable:
    return Unserializable(f"The result cannot be cached exactly: {problem}. {fix}.")


class _Check:
    def __init__(self) -> None:
        self.plain = True
        self._sizes: dict[int, int] = {}
        """By id. JSON spells out a shared part each time, but here it is walked only once."""

    def size(self, items: Any, depth: int) -> int:
        """A lower bound on the bytes that `items` take in JSON."""
        size = 2 * len(items)
        for item in items:
            kind = type(item)
            if kind is str:
                size += len(item)
            elif kind is float:
                self.plain &= isfinite(item)
            elif kind is int or kind is bool or item is None:
                pass
            elif known := self._sizes.get(id(item)):
                size += known
            elif inner := (item if kind is list else self._parts(item)):
                if depth >= MAX_DEPTH:
                    raise refusal(
                        f"it contains itself or is nested more than {MAX_DEPTH} deep",
                        "Return a flatter value, in which parts refer to each other by id",
                    )
                size += self._sizes.setdefault(id(item), self.size(inner, depth + 1))
            elif kind is bytes:
                size += len(item)
        if size > MAX_SIZE:
            raise refusal(
                f"as JSON it would take more than {MAX_SIZE // 2**20} MiB",
                "Return less, and refer to repeated parts by id",
            )
        return size

    def _parts(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, dict):
            self.plain = self.plain and kind is dict and {str}.issuperset(map(type, value))
            return [*value, *value.values()]
        self.plain = False
        if isinstance(value, _CONTAINERS):
            return value
        _check_kind(value)
        return list(attributes(value).values()) if is_record(value) else ()


def _check_kind(value: Any) -> None:
    kind = type(value)
    if hasattr(kind, "get_secret_value"):
        fix = "Secrets are not written to the cache: return a value without them"
    elif hasattr(kind, "_sa_class_manager") or (hasattr(kind, "_meta") and hasattr(kind, "save")):
        fix = "An ORM row is tied to its session: return a dataclass, model or dict made from it"
    elif isinstance(value, Iterator):
        fix = "An iterator can be read only once: return a list"
    else:
        return
    raise refusal(f"it is or holds a {kind.__qualname__}", fix)
