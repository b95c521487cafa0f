"""Which results can be handed to many callers as one object."""

import sys
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address
from pathlib import PosixPath, PurePosixPath, PureWindowsPath, WindowsPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from asynccache._support.records import attributes, field_names, is_derived

_ATOMS = frozenset(
    {
        *(str, bytes, int, float, bool, complex, range, type(None), Decimal, Fraction, UUID),
        *(date, datetime, time, timedelta, timezone, ZoneInfo, IPv4Address, IPv6Address),
        *(PosixPath, WindowsPath, PurePosixPath, PureWindowsPath),
    }
)
_WITH_ITS_ATTRIBUTES = 3
"""A record takes about this many times what `getsizeof` says."""


def size_if_immutable(value: Any) -> int | None:
    """About how many bytes a decoded value takes, or None if any part of it can be changed."""
    size, left, seen = 0, [value], set()
    while left:
        kind: Any = type(part := left.pop())
        if kind in _ATOMS:
            size += sys.getsizeof(part)
        elif id(part) in seen or isinstance(part, Enum):  # Every decoding gives the same member.
            continue
        elif _is_frozen_collection(kind):
            size += sys.getsizeof(part)
            left += part
            seen.add(id(part))
        elif _is_frozen_record(kind):
            size += sys.getsizeof(part) * _WITH_ITS_ATTRIBUTES
            left += attributes(part).values()
            seen.add(id(part))
        else:
            return None
    return size


def _is_frozen_collection(kind: Any) -> bool:
    """A subclass, such as a named tuple, must have nowhere to keep attributes."""
    if kind is frozenset:
        return True
    return issubclass(kind, tuple) and not kind.__dictoffset__


@lru_cache(4096)
def _is_frozen_record(kind: Any) -> bool:
    # What a cached property has worked out would be shared too, and may be a list.
    if field_names(kind) is None or any(is_derived(kind, name) for name in dir(kind)):
        return False
    if issubclass(kind, list | dict | set):
        return False
    if hasattr(kind, "__pydantic_fields_set__"):
        config = getattr(kind, "model_config", {})
        has_more = config.get("extra") == "allow" or getattr(kind, "__private_attributes__", True)
        return bool(config.get("frozen")) and not has_more
    if params := vars(kind).get("__dataclass_params__"):  # A plain subclass takes new attributes.
        return bool(params.frozen)
    if config := getattr(kind, "__struct_config__", None):
        return bool(config.frozen) and not config.dict
    is_attrs = hasattr(kind, "__attrs_attrs__") and not hasattr(kind, "__getattr__")  # As above.
    return is_attrs and kind.__setattr__.__name__ == "_frozen_setattrs"
