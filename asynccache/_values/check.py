"""Looking a result over: how large it is, and where a part is that cannot be stored."""

import gc
from collections import ChainMap, deque
from collections.abc import Mapping
from datetime import datetime, time
from math import isfinite
from types import MappingProxyType, SimpleNamespace
from typing import Any

from asynccache._support.errors import Unserializable
from asynccache._support.records import attributes, is_named_tuple
from asynccache._values.forms import Unfit
from asynccache._values.kinds import advice_for, never_stored, storage_of
from asynccache._values.layouts import Layout

MAX_DEPTH = 128
MAX_SIZE = 512 * 2**20
"""The most that Redis takes in one value."""

_SMALL = 10_000
_SEQUENCES = (list, tuple, set, frozenset, deque)
_MAPPINGS = (dict, MappingProxyType, ChainMap)


def is_small_and_plain(value: Any) -> bool:
    """Whether a value is a little of JSON's own types. It leaves keys of dicts to orjson."""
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


def is_large(value: Any) -> bool:
    """Whether a value of any kind leads to more objects than are encoded in a few milliseconds."""
    level, room = [value], _SMALL
    while level:
        level = gc.get_referents(*level)
        if (room := room - len(level)) < 0:
            return True
        level = [each for each in filter(gc.is_tracked, level) if not isinstance(each, type)]
    return False


def check(value: Any) -> None:
    """Raise `Unserializable` if a result is endless, or holds something that is never stored."""
    _Walk(None).run(value)


def refusal_of(value: Any, unfit: Unfit) -> Unserializable:
    """The error that says where in the result a part is, and what to do about it."""
    try:
        _Walk(unfit).run(value)
    except Unserializable as error:
        return error
    return _refusal(unfit, ["[...]"])


def refusal(problem: str, fix: str) -> Unserializable:
    return Unserializable(f"The result cannot be cached exactly: {problem}. {fix}.")


def _refusal(unfit: Unfit, steps: list[str]) -> Unserializable:
    kind = type(unfit.part)
    what, fix = f"is a {kind.__qualname__}", unfit.fix or never_stored(kind) or advice_for(kind)
    error = refusal(f"result{''.join(steps)} {what}", fix)
    error.for_logs = str(refusal(f"a part of it {what}", fix))  # A dict's key may be data.
    return error


class _Walk:
    def __init__(self, wanted: Unfit | None) -> None:
        self._wanted = wanted
        self._path: list[Any] = []
        self._sizes: dict[int, tuple[Any, int]] = {}
        """By id. A shared part is stored each time, but here it is walked only once."""

    def run(self, value: Any) -> None:
        try:
            self._size([value])
        except Unfit as unfit:
            path = [*self._path, unfit.part]
            raise _refusal(unfit, list(map(_step, path, path[1:]))) from None

    def _size(self, items: Any) -> int:
        """A lower bound on the bytes that `items` take."""
        size = 2 * len(items)
        for item in items:
            kind = type(item)
            if self._wanted and item is self._wanted.part:
                raise self._wanted
            if kind is str or kind is bytes:
                size += len(item)
            elif kind is not int and kind is not float and kind is not bool and item is not None:
                if id(item) not in self._sizes:
                    self._sizes[id(item)] = item, self._size_inside(item)
                size += self._sizes[id(item)][1]
        if size > MAX_SIZE:
            raise refusal(
                f"it would take more than {MAX_SIZE // 2**20} MiB",
                "Return less, and refer to repeated parts by id",
            )
        return size

    def _size_inside(self, item: Any) -> int:
        if storage_of(type(item)) is None and never_stored(type(item)):
            raise Unfit(item)
        if not (parts := [*_items(item), *_attributes(item).values()]):
            return getattr(item, "nbytes", 0) if storage_of(type(item)) else 0
        if len(self._path) >= MAX_DEPTH:
            raise refusal(
                f"it contains itself or is nested more than {MAX_DEPTH} deep",
                "Return a flatter value, in which parts refer to each other by id",
            )
        self._path.append(item)
        size = self._size(parts)
        self._path.pop()
        return size


def _items(value: Any) -> Any:
    if isinstance(value, _MAPPINGS):
        return [*value, *value.values()]
    return value if isinstance(value, _SEQUENCES) else ()


def _attributes(value: Any) -> Mapping[str, Any]:
    if isinstance(value, datetime | time):
        return {"tzinfo": value.tzinfo} if value.tzinfo else {}
    if type(value) in (list, dict):
        return {}
    if type(value) is SimpleNamespace or isinstance(storage_of(type(value)), Layout):
        return attributes(value)
    return {}


def _step(parent: Any, child: Any) -> str:
    """How a program gets from one to the other. Of a dict's keys, only names are shown."""
    named = parent._asdict() if is_named_tuple(parent) else _attributes(parent)
    for name, part in named.items():
        if part is child:
            return f".{name}"
    for key, part in parent.items() if isinstance(parent, _MAPPINGS) else enumerate(parent):
        if part is child and isinstance(parent, list | tuple | deque):
            return f"[{key}]"
        if part is child and isinstance(key, str) and key.replace("_", "").isalpha():
            return f"[{str(key)!r}]" if len(key) <= 40 else "[...]"
    return "[...]"
