"""The identity of an argument: text that is equal just for equal values of the same types."""

import dataclasses
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from typing import Any
from uuid import UUID

from asynccache._support.errors import UnstableKey
from asynccache._support.records import attributes, is_model, is_named_tuple

SCALARS = (
    str, int, float, bytes, Decimal, Fraction, UUID, date, time, timedelta, PurePath,
    IPv4Address, IPv6Address, IPv4Network, IPv6Network,
)  # fmt: skip
"""Immutable types whose text says all there is to say about a value."""

MAX_DEPTH = 64
MAX_ITEMS = 100_000
MAX_TEXT = 16 * 2**20
"""Limits on one argument. A part that it holds several times counts each time."""

_LITERALS = frozenset({int, float, bool, type(None)})


class NoIdentity(Exception):
    """Carries the type that has none, up to where the parameter's name is known."""


class TooLarge(Exception):
    """Says which limit a value is past."""


def qualified_name(thing: Any) -> str:
    """The name of a class or function, the same whether its module is run or imported."""
    module = thing.__module__
    if module in ("__main__", "__mp_main__"):
        main = sys.modules.get(module)
        spec = getattr(main, "__spec__", None)
        module = spec.name if spec else PurePath(getattr(main, "__file__", "__main__")).stem
    return f"{module}.{thing.__qualname__}"


def identify(value: Any) -> str:
    """Raises `NoIdentity` or `TooLarge`."""
    kind = type(value)
    if kind is str and len(value) <= MAX_TEXT:
        return ascii(value)  # Unlike repr(), it does not depend on Python's Unicode version.
    return repr(value) if kind in _LITERALS else _Walk().identify(value, 0)


def identify_argument(name: str, value: Any, how: Callable[[Any], str] = identify) -> str:
    """`how(value)`, or an error that names the parameter and the fix."""
    try:
        return how(value)
    except TooLarge as error:
        problem = f"{error}, so it cannot be part of a key. Pass an id or a digest of it instead"
    except NoIdentity as error:
        kind = error.args[0]
        problem = (
            f"{'is' if kind is type(value) else 'holds'} a {kind.__qualname__}, so it has no "
            "identity that is the same in every process. "
            f'Key it by an attribute, as in key="...:{{{name}.id}}"'
        )
    raise UnstableKey(
        f"{name!r} {problem}, or, only if the result does not depend on it, leave it out with "
        f"ignore=[{name.partition('.')[0]!r}]."
    )


def check_length(length: int) -> None:
    if length > MAX_TEXT:
        raise TooLarge(f"has more than {MAX_TEXT:,} characters or bytes")


class _Walk:
    """One pass over a value, which stops at the first limit that it reaches."""

    __slots__ = ("_items", "_text")

    def __init__(self) -> None:
        self._items = self._text = 0

    def identify(self, value: Any, depth: int) -> str:
        kind = type(value)
        if kind in _LITERALS:
            return repr(value)
        if issubclass(kind, (str, bytes, bytearray)):
            self._text += len(value)
            check_length(self._text)
            if kind is str or kind is bytes:
                return ascii(value)
        if kind is list:
            return f"[{','.join(self._each(value, depth))}]"
        if kind is tuple:
            return f"({','.join(self._each(value, depth))})"
        if kind is dict:
            return f"<{','.join(sorted(self._pairs(value, depth)))}>"
        if issubclass(kind, type):
            return f"type({qualified_name(value)})"
        # UUID and path classes differ between drivers and Python versions; their values do not.
        if issubclass(kind, UUID):
            return f"UUID('{value}')"
        if issubclass(kind, PurePath):
            return f"Path({self.identify(str(value), depth)})"
        return f"{qualified_name(kind)}({self._contents(value, kind, depth)})"

    def _contents(self, value: Any, kind: type[Any], depth: int) -> str:
        if issubclass(kind, Enum):
            # Combined flags, and members made up by `_missing_`, are told apart by value.
            declared = kind.__members__.get(value._name_) is value
            return str(value._name_) if declared else self.identify(value._value_, depth)
        if issubclass(kind, SCALARS):
            # A subclass may hold more than its text shows, such as an amount's currency.
            standard = kind.__module__ in sys.stdlib_module_names
            more = None if standard else attributes(value)
            return f"{_scalar(value)},{self.identify(more, depth)}" if more else _scalar(value)
        if kind in (set, frozenset):
            return ",".join(sorted(self._each(value, depth)))
        if kind is deque or is_named_tuple(value):
            return ",".join(self._each(value, depth))
        if kind is bytearray:
            return repr(bytes(value))
        if kind is range:
            return f"{value.start},{value.stop},{value.step}"
        if kind is OrderedDict:
            return ",".join(self._pairs(value, depth))
        if kind is defaultdict:
            return ",".join(sorted(self._pairs(value, depth)))
        if is_model(value):
            given = ",".join(sorted(map(ascii, value.model_fields_set)))
            return f"{self.identify(attributes(value), depth)}{given}"
        if dataclasses.is_dataclass(kind) and not issubclass(kind, (list, dict, set, deque)):
            return self.identify(attributes(value), depth)
        raise NoIdentity(kind)

    def _each(self, values: Collection[Any], depth: int) -> list[str]:
        self._enter(values, depth)
        return [self.identify(value, depth + 1) for value in values]

    def _pairs(self, items: Mapping[Any, Any], depth: int) -> list[str]:
        self._enter(items, depth)
        identify = self.identify
        return [f"{identify(k, depth + 1)}:{identify(v, depth + 1)}" for k, v in items.items()]

    def _enter(self, container: Collection[Any], depth: int) -> None:
        self._items += len(container)
        if depth >= MAX_DEPTH:
            raise TooLarge(f"contains itself or is nested more than {MAX_DEPTH} deep")
        if self._items > MAX_ITEMS:
            raise TooLarge(f"has more than {MAX_ITEMS:,} items")


def _scalar(value: Any) -> str:
    if isinstance(value, datetime | time):
        zone = value.tzinfo
        name = getattr(zone, "key", None) or getattr(zone, "zone", "")  # zoneinfo, then pytz.
        return f"{value.isoformat()},{name!a},{value.fold}"
    base: Any
    for base in (str, int, float, bytes):
        if isinstance(value, base):
            return ascii(base.__getnewargs__(value)[0])  # The plain value, whatever is overridden.
    return ascii(str(value))
