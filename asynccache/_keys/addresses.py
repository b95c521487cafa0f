"""The name and tags of a call's entry, remembered for recent calls with simple arguments.

Working them out takes longer than all the rest of a local hit.
"""

from collections.abc import Callable, Hashable
from datetime import date
from enum import EnumType
from operator import itemgetter
from typing import Any, TypeAlias
from uuid import UUID

from asynccache._keys.binding import Arguments, Keywords
from asynccache._keys.names import LONGEST_WHOLE, UNTAGGED, Tags, entry_name
from asynccache._keys.scheme import KeyScheme, class_of

Address: TypeAlias = tuple[bytes, Tags, "AddressOf | None"]
"""A name and tags, and how to work them out again if the arguments are such as can change."""
AddressOf: TypeAlias = Callable[[Arguments, Keywords], Address]

_REMEMBERED = 4096
_FEW = 256
_LONGEST_TEXT = 200

SIMPLE = frozenset({int, str, type(None), UUID, date})
"""Values of exactly these types never change, and if they are equal they have the same key."""


class Addresses:
    """Look in `known` under `handle_of(*args, **kwargs)`, and if it is not there, `work_out`."""

    def __init__(self, scheme: KeyScheme) -> None:
        self._scheme = scheme
        self.known: dict[Hashable, Address] = {}
        self.served: dict[Hashable, Callable[[], Any]] = {}
        """For calls with simple arguments, a weak reference to the local copy that answered."""
        self._sweep_at = _FEW
        self.handle_of: Callable[..., Hashable] = _no_handle
        self.arity = -1
        """1 if a call with one positional argument of a `SIMPLE` type has that as its handle."""
        self._form, self._tags = b"", UNTAGGED
        self._in_order: Callable[[Any], Any] | None = None
        """None until a call with ints has shown whether there is a form for them."""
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
                if scheme.parameters.positional == scheme.parameters.names == scheme.inputs:
                    self.arity = 1 if len(parts) == 1 else -1

    def forget(self) -> None:
        self.known.clear()
        self.served.clear()
        self._form, self._in_order = b"", None

    def note_served(self, handle: Hashable, copy: Callable[[], Any]) -> None:
        served = self.served
        if len(served) >= self._sweep_at:  # So it stays within twice the copies that are left.
            for gone in [it for it, reference in served.copy().items() if reference() is None]:
                served.pop(gone, None)
            self._sweep_at = 2 * len(served) + _FEW
        served[handle] = copy

    def work_out(self, args: Arguments, kwargs: Keywords, handle: Hashable = ...) -> Address:
        if handle is ...:
            handle = self.handle_of(*args, **kwargs)
        name, form, tags = b"", self._form, self._tags
        if form and type(handle) is int:
            name = form % handle
        elif form and self._in_order and _are_ints(handle):
            name = form % self._in_order(handle)
        if 0 < len(name) <= LONGEST_WHOLE:
            if len(self.known) >= _REMEMBERED:  # Forgetting others would cost more than it saves.
                return name, tags, None
        else:
            scheme = self._scheme
            values = scheme.values_of(*args, **kwargs)
            key = scheme.key(values)
            name, tags = entry_name(key), scheme.tags(values, key)
            for part in handle if type(handle) is tuple else (handle,):
                if part is _UNKNOWABLE or (type(part) is str and len(part) > _LONGEST_TEXT):
                    return name, tags, self._work_out_again
            if not self._in_order and (type(handle) is int or _are_ints(handle)):
                form, order = scheme.form_for_ints(values) or (b"", [0])
                self._tags, self._in_order = tags, itemgetter(*order)
                self._form = form
        if len(self.known) >= _REMEMBERED:
            self.known.clear()
        address = self.known[handle] = name, tags, None
        return address

    def _work_out_again(self, args: Arguments, kwargs: Keywords) -> Address:
        return self.work_out(args, kwargs, _UNKNOWABLE)


_INT = frozenset({int})
_UNKNOWABLE = object()
_BOOLS = (object(), object())
"""They stand in for False and True, which equal 0 and 1."""


def _are_ints(handle: Any) -> bool:
    return type(handle) is tuple and _INT.issuperset(map(type, handle))


def _other(value: Any) -> Hashable:
    kind: Any = type(value)
    if kind is bool:
        return _BOOLS[value]
    if type(kind) is EnumType and type(value._value_) in (int, str):
        return kind, value._name_, value._value_
    return value if issubclass(kind, type) and kind.__hash__ is type.__hash__ else _UNKNOWABLE


def _no_handle(*args: Any, **kwargs: Any) -> Hashable:
    return _UNKNOWABLE
