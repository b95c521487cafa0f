"""The name and tags of a call's entry, remembered for recent calls with simple arguments.

Working them out takes longer than all the rest of a local hit.
"""

from collections.abc import Callable, Hashable
from datetime import date
from enum import EnumType
from typing import Any, TypeAlias
from uuid import UUID

from asynccache._keys.binding import Arguments, Keywords
from asynccache._keys.names import Tags, entry_name
from asynccache._keys.scheme import KeyScheme, class_of

Address: TypeAlias = tuple[bytes, Tags, "AddressOf | None"]
"""A name and tags, and how to work them out again if the arguments are such as can change."""
AddressOf: TypeAlias = Callable[[Arguments, Keywords], Address]

_REMEMBERED = 4096
_LONGEST_TEXT = 200

SIMPLE = frozenset({int, str, type(None), UUID, date})
"""Values of exactly these types never change, and if they are equal they have the same key."""


class Addresses:
    """Look in `known` under `handle_of(*args, **kwargs)`, and if it is not there, `work_out`."""

    def __init__(self, scheme: KeyScheme) -> None:
        self._scheme = scheme
        self.known: dict[Hashable, Address] = {}
        self.handle_of: Callable[..., Hashable] = _no_handle
        if scheme.inputs is not None:
            parts = [
                f"({name} if _type_({name}) in _simple_ else _other_({name}))"
                for name in scheme.inputs
            ]
            if (name := scheme.class_field) and name not in scheme.inputs:
                parts.append(f"_class_({name})")
            scope = {"_type_": type, "_simple_": SIMPLE, "_other_": _other, "_class_": class_of}
            if scope.keys().isdisjoint(scheme.parameters.names):
                self.handle_of = scheme.parameters.compile(f"({', '.join(parts)})", scope)

    def work_out(self, args: Arguments, kwargs: Keywords, handle: Hashable = ...) -> Address:
        scheme = self._scheme
        values = scheme.values_of(*args, **kwargs)
        key = scheme.key(values)
        name, tags = entry_name(key), scheme.tags(values, key)
        if handle is ...:
            handle = self.handle_of(*args, **kwargs)
        for part in handle if type(handle) is tuple else (handle,):
            if part is _UNKNOWABLE or (type(part) is str and len(part) > _LONGEST_TEXT):
                return name, tags, self.work_out
        if len(self.known) >= _REMEMBERED:
            self.known.clear()
        address = self.known[handle] = name, tags, None
        return address


_UNKNOWABLE = object()
_BOOLS = (object(), object())
"""They stand in for False and True, which equal 0 and 1."""


def _other(value: Any) -> Hashable:
    kind: Any = type(value)
    if kind is bool:
        return _BOOLS[value]
    if type(kind) is EnumType and type(value._value_) in (int, str):
        return kind, value._name_, value._value_
    return value if issubclass(kind, type) and kind.__hash__ is type.__hash__ else _UNKNOWABLE


def _no_handle(*args: Any, **kwargs: Any) -> Hashable:
    return _UNKNOWABLE
